// Quantised weights times a few rows, on the tensor cores: the kernel of decoding and verifying.
//
// Work    A block makes 16 * TILES outputs for 8 * ROW_TILES rows. Its WARPS warps take the steps
//         of those tiles in turn, and their sums are added in the order of the warps.
// Bits    WARPS is fixed for a matrix, and nothing else touches the order of a sum, so a row's
//         result is the same in any batch.
// Parts   One launch serves up to four projections of one input, in formats FIRST and SECOND.
// GATED   Tile 0 comes from part 0 and tile 1 from part 1: the result is activation(0) * 1.
// ROUTED  The rows are those that chose one expert, as listed by experts.cu.
// Timing  The first weights are on their way before the kernel waits for its input.

#include "activations.cuh"
#include "tiles.cuh"

constexpr int THREADS = 32 * WARPS, ROWS = 8 * ROW_TILES;
constexpr int OUTPUTS = GATED ? 16 : 16 * TILES;
constexpr int SUM_PITCH = 16 * TILES + 4;  // Keeps a warp's stores on distinct banks.

struct Part {
    const u8 *tiles;
    const u32 *grid;
    const float *bias;
    Sink out;
    int outputs;
    int first_block;
    int second_format;
};

struct Routing {
    const int *groups;  // Each is an expert, a count, and ROWS choices.
    int expert_tiles;
    int choices_per_input;
};

struct Job {
    Part parts[4];
    Operand x;
    const float *residual;
    Routing routing;
    int rows;
    int activation;
};

// The rows of one block.
struct Batch {
    const int *choices;
    int first, count, first_tile;

    DEVICE Batch(const Job &job) {
        if (ROUTED) {
            const int *group = job.routing.groups + blockIdx.x * (2 + ROWS);
            first_tile = group[0] * job.routing.expert_tiles, count = group[1], choices = group + 2;
        } else {
            first_tile = 0, first = blockIdx.x * ROWS, count = min(ROWS, job.rows - first);
        }
    }

    DEVICE int output_row(int i) const { return ROUTED ? choices[i] : first + i; }

    // Lanes past the last row repeat it, which costs no extra traffic.
    DEVICE int input_row(const Job &job, int i) const {
        const int row = output_row(min(i, count - 1));
        return ROUTED ? row / job.routing.choices_per_input : row;
    }
};

using Sums = float[TILES][ROW_TILES][4];

template <class F>
DEVICE void multiply_step(Step<F> (&weights)[TILES], const u16 *(&x)[ROW_TILES], int first_piece,
                          int piece_stride, const u32 *grid, Sums &sums) {
    UNROLL for (int tile = 0; tile < TILES; ++tile) weights[tile].settle();
    UNROLL for (int piece = 0; piece < F::PIECES; ++piece) {
        uint4 b[ROW_TILES];
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            b[r] = read<uint4>(x[r] + (first_piece + piece) * piece_stride);
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
            Pair upper[4], lower[4];
            F::expand(weights[tile].upper, piece, grid, upper);
            F::expand(weights[tile].lower, piece, grid, lower);
            UNROLL for (int r = 0; r < ROW_TILES; ++r) {
                mma(sums[tile][r], upper[0], lower[0], upper[1], lower[1], b[r].x, b[r].y);
                mma(sums[tile][r], upper[2], lower[2], upper[3], lower[3], b[r].z, b[r].w);
            }
        }
    }
}

template <class F>
DEVICE void multiply(const Job &job, const Part &part, const Batch &batch, Sums &sums) {
    constexpr int BYTES = Step<F>::BYTES;
    const int steps = job.x.pitch / 256 * Step<F>::PER_BLOCK, block = blockIdx.y - part.first_block;
    const u8 *tiles[TILES];
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int index = batch.first_tile + (GATED ? block : block * TILES + tile);
        tiles[tile] = (GATED ? job.parts[tile] : part).tiles + u64(index) * steps * BYTES;
    }
    Step<F> weights[TILES];
    const auto load = [&](int step) {
        if (step < steps)
            UNROLL for (int t = 0; t < TILES; ++t) weights[t].load(tiles[t] + step * BYTES);
    };
    load(warp_id());

    __shared__ __align__(8) u32 grid[F::GRID_WORDS ? F::GRID_WORDS : 1];
    if constexpr (F::GRID_WORDS > 0) {
        for (int i = threadIdx.x; i < F::GRID_WORDS; i += THREADS) grid[i] = part.grid[i];
        __syncthreads();
    }
    const u16 *x[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; ++r)
        x[r] = job.x.row(batch.input_row(job, 8 * r + lane_id() / 4)) + lane_id() % 4 * 8;
    if (!ROUTED) await_earlier_kernels();

    UNROLL_BY(1) for (int step = warp_id(); step < steps; step += WARPS) {
        multiply_step<F>(weights, x, step * F::PIECES, TILED ? 256 : 32, grid, sums);
        load(step + WARPS);
    }
}

DEVICE void finish(const Job &job, const Part &part, const Batch &batch, const Sums &sums) {
    auto shared = reinterpret_cast<float (*)[ROWS][SUM_PITCH]>(dynamic_shared());
    UNROLL for (int tile = 0; tile < TILES; ++tile)
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            UNROLL for (int i = 0; i < 4; ++i)
                shared[warp_id()][8 * r + lane_id() % 4 * 2 + i % 2]
                      [16 * tile + i / 2 * 8 + lane_id() / 4] = sums[tile][r][i];
    __syncthreads();

    const int column = threadIdx.x % OUTPUTS;
    const int output = (blockIdx.y - part.first_block) * OUTPUTS + column;
    if (output >= part.outputs) return;
    const auto total = [&](int i, int at, const float *bias) {
        float sum = 0.0f;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += shared[warp][i][at];
        return fmaf(sum, OPERAND_SCALE, bias ? bias[output] : 0.0f);
    };
    for (int i = threadIdx.x / OUTPUTS; i < batch.count; i += THREADS / OUTPUTS) {
        const int row = batch.output_row(i);
        const float residual = job.residual ? job.residual[u64(row) * part.outputs + output] : 0.0f;
        float value = activate(job.activation, total(i, column, part.bias));
        if (GATED) value *= total(i, 16 + column, job.parts[1].bias);
        part.out.store(row, output, value + residual);
    }
}

KERNEL void __launch_bounds__(THREADS, RESIDENT) matmul(const __grid_constant__ Job job) {
    admit_next_kernel();
    if (ROUTED) await_earlier_kernels();
    const Batch batch(job);
    if (ROUTED && batch.count == 0) return;
    int index = 0;
    if (!GATED)
        UNROLL for (int i = 1; i < 4; ++i) index += blockIdx.y >= job.parts[i].first_block;
    const Part &part = job.parts[index];

    Sums sums = {};
#ifdef SECOND
    if (part.second_format)
        multiply<SECOND>(job, part, batch, sums);
    else
#endif
        multiply<FIRST>(job, part, batch, sums);
    finish(job, part, batch, sums);
}
