// Quantised weights times many rows, with the same bits as matmul.cu: for prompts that share a
// pass with running replies.
//
// Work    Each of a block's eight warps takes two tiles of its own, for the block's 64 rows, and
//         makes their WARPS sums one after another. The rows' columns of a step pass through shared
//         memory, so all warps share one read of them.
// Timing  The next step's columns and weights arrive while this step is multiplied.

#include "columns.cuh"

constexpr int SUM_PITCH = 32 * BLOCK_WARPS + 4;  // Keeps a warp's stores on distinct banks.

// `share` numbers this warp's outputs within the part.
template <class F>
DEVICE void multiply(const Job &job, const Part *part, int share, Sums &totals) {
    constexpr int BYTES = Step<F>::BYTES;
    const int steps = job.x.pitch / 256 * Step<F>::PER_BLOCK;
    const u8 *tiles[TILES];
    UNROLL for (int t = 0; t < TILES; ++t) {
        const int index = min(GATED ? share : share * TILES + t, tile_count(part->outputs) - 1);
        tiles[t] = part[GATED ? t : 0].tiles + u64(index) * steps * BYTES;
    }
    Step<F> coming[TILES];
    const auto load = [&](int step) {
        UNROLL for (int t = 0; t < TILES; ++t) coming[t].load(tiles[t] + step * BYTES);
    };
    load(0);
    await_earlier_kernels();
    Columns<F> *columns = reinterpret_cast<Columns<F> *>(dynamic_shared());
    UNROLL for (int r = 0; r < ROW_TILES; ++r) columns[0].start_copy(job, 0, r);
    if (const int row = blockIdx.x * ROWS + threadIdx.x; threadIdx.x < ROWS && row < job.rows)
        RowFactors::find(job, threadIdx.x, row, blockIdx.y == 0);

    Sums sums = {};
    UNROLL_BY(1) for (int done = 0, step = 0; done < steps; ++done) {
        const bool ends_sum = step + WARPS >= steps, more = done + 1 < steps;
        step = ends_sum ? step % WARPS + 1 : step + WARPS;
        Columns<F>::await();
        Step<F> weights[TILES];
        UNROLL for (int t = 0; t < TILES; ++t) weights[t] = coming[t], weights[t].settle();
        UNROLL for (int piece = 0; piece < F::PIECES; ++piece) {
            columns[done % 2].multiply(weights, piece, sums);
            // A few at a time, so that the tensor cores are never long without work.
            UNROLL for (int r = 0; r < ROW_TILES; ++r)
                if (more && r * (F::PIECES / 4) / ROW_TILES == piece)
                    columns[(done + 1) % 2].start_copy(job, step, r);
            // Only now are there registers for it.
            if (more && piece + 1 == F::PIECES / 2) load(step);
        }
        if (!ends_sum) continue;
        UNROLL for (int t = 0; t < TILES; ++t)
            UNROLL for (int r = 0; r < ROW_TILES; ++r)
                UNROLL for (int i = 0; i < 4; ++i)
                    totals[t][r][i] += sums[t][r][i], sums[t][r][i] = 0.0f;
    }
}

// Through shared memory, so that a thread has eight consecutive outputs of a row.
DEVICE void finish(const Job &job, const Part *parts, int block, const Sums &totals) {
    auto shared = reinterpret_cast<float (*)[SUM_PITCH]>(dynamic_shared());
    __syncthreads();
    UNROLL for (int t = 0; t < TILES; ++t)
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            UNROLL for (int i = 0; i < 4; ++i)
                shared[8 * r + lane_id() % 4 * 2 + i % 2]
                      [32 * warp_id() + 16 * t + i / 2 * 8 + lane_id() / 4] = totals[t][r][i];

    constexpr int ROW_THREADS = BLOCK_WARPS * WARP_OUTPUTS / 8,
                  TURNS = ROWS * ROW_THREADS / THREADS;
    const Part part = *parts;
    const int own = threadIdx.x % ROW_THREADS * 8, output = block * 8 * ROW_THREADS + own;
    const int column = own / WARP_OUTPUTS * 32 + own % WARP_OUTPUTS, width = part.outputs;
    const auto row_of = [](int turn) { return (turn * THREADS + int(threadIdx.x)) / ROW_THREADS; };
    const bool folds = !GATED && job.folding.norms;
    Eight biases(part.bias, output, width),
        up_biases(GATED ? parts[1].bias : nullptr, output, width);
    Eight gains(folds ? job.folding.weight : nullptr, output, width);
    const auto residual_of = [&](int turn) {
        const int row = blockIdx.x * ROWS + row_of(turn);
        const bool adds = !GATED && job.residual && turn < TURNS && row < job.rows;
        return Eight(adds ? job.residual + u64(row) * width : nullptr, output, width);
    };
    Eight residuals = residual_of(0), next = residual_of(1);
    __syncthreads();

    // Unrolled, this would take longer to fetch than to run.
    UNROLL_BY(1) for (int turn = 0; turn < TURNS; ++turn) {
        const int i = row_of(turn), row = blockIdx.x * ROWS + i;
        if (row >= job.rows) return;
        const RowFactors factors = RowFactors::of(i);
        Eight values(shared[i], column, SUM_PITCH),
            ups(GATED ? shared[i] : nullptr, column + 16, SUM_PITCH);
        UNROLL for (int n = 0; n < 8; ++n)
            values[n] = factors.value(values[n], biases[n], ups[n], up_biases[n]) + residuals[n];
        residuals = next, next = residual_of(turn + 2);
        part.out.store(row, output, width, values);
        if (!folds) continue;
        u64 squares = 0;
        UNROLL for (int n = 0; n < 8; ++n) {
            const float guessed = output + n < width ? values[n] * factors.guess : 0.0f;
            squares += Folding::square(guessed);
            values[n] = Folding::operand(guessed, gains[n]);
        }
        Sink{job.folding.out}.store(row, output, width, values);
        job.folding.add<32>(row, true, squares);
    }
}

KERNEL void __launch_bounds__(THREADS, 1) matmul(const __grid_constant__ Job job) {
    admit_next_kernel();
    start_grid_copies(job);
    int block = blockIdx.y;
    const Part *part = job.parts + find_part(job, BLOCK_WARPS * WARP_OUTPUTS, block);
    const int share = block * BLOCK_WARPS + warp_id();
    Sums totals = {};
    with_format(*part, [&](auto format) { multiply<decltype(format)>(job, part, share, totals); });
    finish(job, part, block, totals);
}
