// Quantised weights times a few rows, on the tensor cores: the kernel of decoding and verifying.
//
// Work    A block makes 16 * TILES outputs for 8 * ROW_TILES rows, and each warp one of their sums.
// ROUTED  The rows are those that chose one expert, as listed by experts.cu.
// Timing  The first weights are on their way before the kernel waits for its input.

#include "matmul_job.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int SUM_PITCH = 16 * TILES + 4;  // Keeps a warp's stores on distinct banks.

// The rows and the weights of one block.
struct Share {
    const volatile int *choices;  // Volatile, as they may be read before the kernel waits.
    const Part *part;
    int first_row, rows;
    int expert = 0, block = blockIdx.y;

    DEVICE Share(const Job &job) {
        if (ROUTED) {
            const volatile int *group = job.routing.groups + blockIdx.x * (2 + ROWS);
            expert = group[0], rows = group[1], choices = group + 2, part = job.parts;
            if (expert == job.routing.experts) expert = 0, part += 1 + GATED;
        } else {
            first_row = blockIdx.x * ROWS, rows = min(ROWS, job.rows - first_row);
            part = job.parts + find_part(job, WARP_OUTPUTS, block);
        }
    }

    DEVICE int output_row(int i) const { return ROUTED ? choices[i] : first_row + i; }

    // Lanes past the last row repeat it, which costs no extra traffic.
    DEVICE int input_row(const Job &job, int i) const {
        const int row = output_row(min(i, rows - 1));
        return ROUTED ? row / job.routing.choices_per_input : row;
    }
};

template <class F>
DEVICE void multiply(const Job &job, const Share &share, Sums &sums) {
    constexpr int BYTES = Step<F>::BYTES;
    const int steps = job.x.pitch / 256 * Step<F>::PER_BLOCK;
    const int first_tile = share.expert * tile_count(share.part->outputs);
    const u8 *tiles[TILES];
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int index = first_tile + (GATED ? share.block : share.block * TILES + tile);
        tiles[tile] = share.part[GATED ? tile : 0].tiles + u64(index) * steps * BYTES;
    }
    Step<F> weights[TILES];
    const auto load = [&](int step) {
        if (step < steps)
            UNROLL for (int t = 0; t < TILES; ++t) weights[t].load(tiles[t] + step * BYTES);
    };
    load(warp_id());

    const u16 *x[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; ++r)
        x[r] = job.x.row(share.input_row(job, 8 * r + lane_id() / 4)) + lane_id() % 4 * 8;
    if (F::GRID_WORDS > 0) sync_copies();
    await_earlier_kernels();

    UNROLL_BY(1) for (int step = warp_id(); step < steps; step += WARPS) {
        const auto input = [&](int r, int piece) {
            return x[r] + (step * F::PIECES + piece) * (TILED ? 256 : 32);
        };
        UNROLL for (int t = 0; t < TILES; ++t) weights[t].settle();
        multiply_pieces<0, F::PIECES>(weights, input, sums);
        load(step + WARPS);
    }
}

DEVICE void finish(const Job &job, const Share &share, const Sums &sums) {
    auto shared = reinterpret_cast<float (*)[ROWS][SUM_PITCH]>(dynamic_shared());
    UNROLL for (int tile = 0; tile < TILES; ++tile)
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            UNROLL for (int i = 0; i < 4; ++i)
                shared[warp_id()][8 * r + lane_id() % 4 * 2 + i % 2]
                      [16 * tile + i / 2 * 8 + lane_id() / 4] = sums[tile][r][i];

    const int column = threadIdx.x % WARP_OUTPUTS, outputs = share.part->outputs;
    const int output = share.block * WARP_OUTPUTS + column;
    const int warps_first = warp_id() * 32 / WARP_OUTPUTS;  // Row; its other lanes have the next.
    const Epilogue epilogue(job, share.part, share.expert, min(output, outputs - 1));
    const auto total = [&](int i, int at) {
        float sum = 0.0f;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += shared[warp][i][at];
        return sum;
    };
    RowFactors factors;
    float residual;
    const auto fetch = [&](int first) {
        const int i = first + lane_id() / WARP_OUTPUTS;
        if (i >= share.rows) return;
        residual = epilogue.residual(share.output_row(i));
        factors = {job, share.input_row(job, i), !ROUTED && blockIdx.y + column == 0};
    };
    fetch(warps_first);  // These loads fly while the block waits for its slowest warp.
    __syncthreads();
    for (int first = warps_first; first < share.rows; fetch(first += THREADS / WARP_OUTPUTS)) {
        const int i = first + lane_id() / WARP_OUTPUTS;
        const bool real = i < share.rows;
        const int row = share.output_row(real ? i : first);
        u64 squares = 0;
        if (real && output < outputs) {
            const float up_sum = GATED ? total(i, 16 + column) : 0.0f;
            squares = epilogue.store(row, factors, total(i, column), up_sum, residual);
        }
        if (!GATED && job.folding.norms) job.folding.add<1, WARP_OUTPUTS>(row, real, squares);
    }
}

KERNEL void __launch_bounds__(THREADS, RESIDENT) matmul(const __grid_constant__ Job job) {
    start_grid_copies(job);
    // Waiting before it admits the next kernel is what settles the groups for that one.
    if (ROUTED && !job.routing.settled) await_earlier_kernels();
    admit_next_kernel();
    const Share share(job);
    if (ROUTED && share.rows == 0) return await_copies(), await_earlier_kernels();
    Sums sums = {};
    with_format(*share.part, [&](auto format) { multiply<decltype(format)>(job, share, sums); });
    finish(job, share, sums);
}
