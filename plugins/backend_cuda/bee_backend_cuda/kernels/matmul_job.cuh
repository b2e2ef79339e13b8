// What the two matmul kernels share: their parameters, one step's arithmetic, and the epilogue.
//
// Bits    An output is WARPS sums added in order, of which sum w takes steps w, w + WARPS and so
//         on. WARPS is fixed for a matrix, so a row's result is the same in any batch.
// Parts   One launch serves up to four projections of one input, in formats FIRST and SECOND.
// GATED   Tile 0 comes from a part and tile 1 from the next, and FUNCTION combines the two.
#pragma once

#include "choices.cuh"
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
    Router router;
    int experts;  // A group of this number has the shared expert, in the later parts.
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
            start_cached_copy16(shared_grid<F>() + i, grid + i);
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

template <class F>
DEVICE void expand_strip(const typename F::Row &strip, int piece, Pair *out) {
    F::expand(strip, piece, shared_grid<F>(), out);
}

// `x(r)` is this lane's share of the piece's columns in row tile r.
template <class F, class Input, class Expand>
DEVICE void multiply_piece(const Step<F> (&weights)[TILES], int piece, Input x, Expand expand,
                           Sums &sums) {
    uint4 b[ROW_TILES];
    UNROLL for (int r = 0; r < ROW_TILES; ++r) b[r] = read<uint4>(x(r));
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
        Pair upper[4], lower[4];
        expand(weights[tile].upper, piece, upper);
        expand(weights[tile].lower, piece, lower);
        UNROLL for (int r = 0; r < ROW_TILES; ++r) {
            mma(sums[tile][r], upper[0], lower[0], upper[1], lower[1], b[r].x, b[r].y);
            mma(sums[tile][r], upper[2], lower[2], upper[3], lower[3], b[r].z, b[r].w);
        }
    }
}

// What the epilogue needs of each of a block's rows. It is read early, and used after a barrier.
struct RowFactors {
    float scale, guess;

    static DEVICE RowFactors &of(int i) {
        __shared__ RowFactors rows[ROWS];
        return rows[i];
    }

    static DEVICE void find(const Job &job, int i, int input_row, bool hands_on) {
        const float guess = !GATED && job.folding.norms ? job.folding.norms[input_row].guess : 0.0f;
        of(i) = {job.scaling.of(input_row, hands_on), guess};
    }

    // An output's value, from its sums and biases.
    DEVICE float value(float sum, float bias, float up_sum, float up_bias) const {
        return combine(FUNCTION, fmaf(sum, scale, bias),
                       GATED ? fmaf(up_sum, scale, up_bias) : 1.0f);
    }
};
