// What the two matmul kernels share: their parameters, one step's arithmetic, and the epilogue.
//
// Bits    An output is WARPS sums added in order, of which sum w takes steps w, w + WARPS and so
//         on. WARPS is fixed for a matrix, so a row's result is the same in any batch.
// Parts   One launch serves up to four projections of one input, in formats FIRST and SECOND.
// GATED   Tile 0 comes from a part and tile 1 from the next, and FUNCTION combines the two.
#pragma once

#include "folded_norm.cuh"
#include "tiles.cuh"

#ifndef SECOND
#define SECOND FIRST
#define ONE_FORMAT
#endif

constexpr int ROWS = 8 * ROW_TILES;
constexpr int WARP_OUTPUTS = GATED ? 16 : 16 * TILES;

struct Part {
    const u8 *tiles;
    const float *bias;
    Sink out;
    int outputs;
    int second_format;
};

struct Routing {
    const int *groups;  // Each is an expert, a count, and ROWS choices.
    int experts;        // A group of this number has the shared expert, in the later parts.
    int choices_per_input;
    int settled;  // Whether the groups were written before this kernel could start.
};

struct Job {
    Part parts[4];
    const u32 *grids[2];  // By format.
    Operand x;
    Scaling scaling;
    const float *residual;
    Folding folding;
    Routing routing;
    int rows;
};

using Sums = float[TILES][ROW_TILES][4];

// The part that a block of `outputs` outputs falls in. `block` becomes its number there.
DEVICE int find_part(const Job &job, int outputs, int &block) {
    int index = 0;
    if (!GATED)
        UNROLL for (int i = 0; i < 3; ++i) {
            const int blocks = (job.parts[i].outputs + outputs - 1) / outputs;
            if (index == i && block >= blocks) block -= blocks, ++index;
        }
    return index;
}

template <class F>
DEVICE u32 *shared_grid() {
    __shared__ __align__(16) u32 words[F::GRID_WORDS ? F::GRID_WORDS : 1];
    return words;
}

template <class F>
DEVICE void start_grid_copy(const u32 *grid) {
    if constexpr (F::GRID_WORDS > 0)
        for (int i = 4 * threadIdx.x; i < F::GRID_WORDS; i += 4 * blockDim.x)
            start_copy16(shared_grid<F>() + i, grid + i);
}

DEVICE void start_grid_copies(const Job &job) {
    start_grid_copy<FIRST>(job.grids[0]);
#ifndef ONE_FORMAT
    start_grid_copy<SECOND>(job.grids[1]);
#endif
}

// Call `work` with a value of the part's format.
template <class Work>
DEVICE void with_format(const Part &part, Work work) {
#ifndef ONE_FORMAT
    if (part.second_format) return work(SECOND());
#endif
    work(FIRST());
}

// Multiply pieces FROM to TO of a step. `x(r, piece)` is this lane's share of row tile r.
template <int FROM, int TO, class F, class Input>
DEVICE void multiply_pieces(const Step<F> (&weights)[TILES], Input x, Sums &sums) {
    UNROLL for (int piece = FROM; piece < TO; ++piece) {
        uint4 b[ROW_TILES];
        UNROLL for (int r = 0; r < ROW_TILES; ++r) b[r] = read<uint4>(x(r, piece));
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
            Pair upper[4], lower[4];
            F::expand(weights[tile].upper, piece, shared_grid<F>(), upper);
            F::expand(weights[tile].lower, piece, shared_grid<F>(), lower);
            UNROLL for (int r = 0; r < ROW_TILES; ++r) {
                mma(sums[tile][r], upper[0], lower[0], upper[1], lower[1], b[r].x, b[r].y);
                mma(sums[tile][r], upper[2], lower[2], upper[3], lower[3], b[r].z, b[r].w);
            }
        }
    }
}

// What the epilogue needs of one row.
struct RowFactors {
    float scale, guess;

    RowFactors() = default;
    // `first` is true in one thread for each row of a launch.
    DEVICE RowFactors(const Job &job, int input_row, bool first)
        : scale(job.scaling.of(input_row, first)),
          guess(job.folding.norms ? job.folding.norms[input_row].guess : 0.0f) {}
};

// What turns the sums of one output into its value, in any row.
struct Epilogue {
    const Job &job;
    const Part &part;
    int output;
    float biases[2] = {}, gain = 0.0f;

    DEVICE Epilogue(const Job &job, const Part *parts, int expert, int output)
        : job(job), part(*parts), output(output) {
        UNROLL for (int i = 0; i <= GATED; ++i)
            if (parts[i].bias) biases[i] = parts[i].bias[expert * part.outputs + output];
        if (job.folding.norms) gain = job.folding.weight[output];
    }

    DEVICE float residual(int row) const {
        return !GATED && job.residual ? job.residual[u64(row) * part.outputs + output] : 0.0f;
    }

    // Returns what a folded norm adds to the row's squares.
    DEVICE u64 store(int row, RowFactors factors, float sum, float up_sum, float residual) const {
        const float up = GATED ? fmaf(up_sum, factors.scale, biases[1]) : 1.0f;
        const float value = combine(FUNCTION, fmaf(sum, factors.scale, biases[0]), up) + residual;
        part.out.store(row, output, value);
        if (GATED || !job.folding.norms) return 0;
        return job.folding.store(row, output, value * factors.guess, gain);
    }
};
