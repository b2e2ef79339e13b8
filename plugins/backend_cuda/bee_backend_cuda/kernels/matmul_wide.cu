// Quantised weights times many rows, with the same bits as matmul.cu: for prompts that share a
// pass with running replies.
//
// Work    Each of a block's eight warps takes two tiles of its own, for the block's 64 rows, and
//         makes their WARPS sums one after another. The rows' columns of a step pass through shared
//         memory, so all warps share one read of them.
// Timing  The next step's columns and weights arrive while this step is multiplied.

#include "matmul_job.cuh"

constexpr int BLOCK_WARPS = 8, THREADS = 32 * BLOCK_WARPS;
constexpr int PIECE_VALUES = 256;  // Of a tile of eight rows, as activations.cuh orders them.

template <class F>
struct Columns {
    static constexpr int TILE_VALUES = F::PIECES * PIECE_VALUES;
    u16 values[ROW_TILES][TILE_VALUES];

    // Tiles past the last row repeat the last tile.
    DEVICE void start_copy(const Job &job, int step) {
        if (8 * threadIdx.x >= TILE_VALUES) return;
        UNROLL for (int r = 0; r < ROW_TILES; ++r) {
            const int number = min(int(blockIdx.x) * ROW_TILES + r, (job.rows - 1) / 8);
            const u16 *tile = job.x.row(8 * number);
            start_copy16(values[r] + 8 * threadIdx.x, tile + step * TILE_VALUES + 8 * threadIdx.x);
        }
    }
};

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
    columns[0].start_copy(job, 0);

    Sums sums = {};
    UNROLL_BY(1) for (int done = 0, step = 0; done < steps; ++done) {
        const bool ends_sum = step + WARPS >= steps, more = done + 1 < steps;
        step = ends_sum ? step % WARPS + 1 : step + WARPS;
        sync_copies();
        if (more) columns[(done + 1) % 2].start_copy(job, step);
        const auto input = [&](int r, int piece) {
            return columns[done % 2].values[r] + piece * PIECE_VALUES + 8 * lane_id();
        };
        Step<F> weights[TILES];
        UNROLL for (int t = 0; t < TILES; ++t) weights[t] = coming[t], weights[t].settle();
        multiply_pieces<0, F::PIECES / 2>(weights, input, sums);
        if (more) load(step);  // Only now are there registers for it.
        multiply_pieces<F::PIECES / 2, F::PIECES>(weights, input, sums);
        if (!ends_sum) continue;
        UNROLL for (int t = 0; t < TILES; ++t)
            UNROLL for (int r = 0; r < ROW_TILES; ++r)
                UNROLL for (int i = 0; i < 4; ++i)
                    totals[t][r][i] += sums[t][r][i], sums[t][r][i] = 0.0f;
    }
}

// A lane has outputs lane / 4 + 8n of two rows in each tile of eight rows.
DEVICE void finish(const Job &job, const Part *part, int share, const Sums &totals) {
    constexpr int EIGHTS = WARP_OUTPUTS / 8, OWN_ROWS = 2 * ROW_TILES;
    const auto row_of = [](int n) {
        return int(blockIdx.x) * ROWS + n / 2 * 8 + lane_id() % 4 * 2 + n % 2;
    };
    const int last = job.rows - 1;
    const bool hands_on = blockIdx.y == 0 && threadIdx.x < 4;
    RowFactors factors[OWN_ROWS];
    UNROLL for (int n = 0; n < OWN_ROWS; ++n)
        factors[n] = {job, min(row_of(n), last), hands_on && row_of(n) <= last};
    u64 squares[OWN_ROWS] = {};
    UNROLL for (int eight = 0; eight < EIGHTS; ++eight) {
        const int output = share * WARP_OUTPUTS + 8 * eight + lane_id() / 4;
        if (output >= part->outputs) continue;
        const Epilogue epilogue(job, part, 0, output);
        float residuals[OWN_ROWS];  // All first, or each load would wait for a store.
        UNROLL for (int n = 0; n < OWN_ROWS; ++n) residuals[n] = epilogue.residual(min(row_of(n), last));
        UNROLL for (int n = 0; n < OWN_ROWS; ++n) {
            const int at = eight % 2 * 2 + n % 2;
            const float sum = totals[eight / 2][n / 2][at], up_sum = totals[1][n / 2][at];
            if (row_of(n) <= last)
                squares[n] += epilogue.store(row_of(n), factors[n], sum, up_sum, residuals[n]);
        }
    }
    if (!GATED && job.folding.norms)
        UNROLL for (int n = 0; n < OWN_ROWS; ++n)
            job.folding.add<4, 32>(row_of(n), row_of(n) <= last, squares[n]);
}

KERNEL void __launch_bounds__(THREADS, 1) matmul(const __grid_constant__ Job job) {
    admit_next_kernel();
    start_grid_copies(job);
    int block = blockIdx.y;
    const Part *part = job.parts + find_part(job, BLOCK_WARPS * WARP_OUTPUTS, block);
    const int share = block * BLOCK_WARPS + warp_id();
    Sums totals = {};
    with_format(*part, [&](auto format) { multiply<decltype(format)>(job, part, share, totals); });
    finish(job, part, share, totals);
}
