// A step's columns of all a wide block's rows, in shared memory, and their product with weights.
//
// With WARP_GROUPS, which only sm_90 has, the tensor cores read them from there by themselves.
// Either way the same sixteen products are added at a time, so the bits are the same.
#pragma once

#include "matmul_job.cuh"

constexpr int BLOCK_WARPS = 8, THREADS = 32 * BLOCK_WARPS;
constexpr int PIECE_VALUES = 256;  // Of a tile of eight rows, as activations.cuh orders them.

// Tiles past the last row repeat the last tile.
DEVICE const u16 *row_tile(const Job &job, int r) {
    return job.x.row(8 * min(int(blockIdx.x) * ROW_TILES + r, (job.rows - 1) / 8));
}

#if WARP_GROUPS
#include "ptx_hopper.cuh"

template <class F>
struct Columns {
    // Wider formats spill. Unquantised ones would also be multiplied in the very registers that
    // the next weights are loaded into, while the tensor cores still read them.
    static_assert(F::WORDS <= 13);

    // Word i of each lane's share goes to 8x8 matrix i. The gaps keep those on distinct banks.
    static constexpr int MATRIX_WORDS = 40;
    u32 words[ROW_TILES][F::PIECES][4][MATRIX_WORDS];

    DEVICE void start_copy(const Job &job, int step, int r) {
        const int first = threadIdx.x / 128, word = threadIdx.x % 128;
        const u16 *source = row_tile(job, r) + step * F::PIECES * PIECE_VALUES + 2 * threadIdx.x;
        UNROLL for (int piece = 0; piece < F::PIECES; piece += THREADS / 128)
            start_copy4(&words[r][first + piece][word % 4][word / 4],
                        source + piece * PIECE_VALUES);
    }

    static DEVICE void await() {
        await_copies();
        show_to_tensor_cores();
        __syncthreads();
    }

    // The sums are complete only after the last piece.
    DEVICE void multiply(const Step<F> (&weights)[TILES], int piece, Sums &sums) const {
        const u64 start = describe_matrices(words, sizeof(words[0][0][0]), sizeof(words[0]));
        UNROLL for (int t = 0; t < TILES; ++t) {
            Pair upper[4], lower[4];
            expand_strip<F>(weights[t].upper, piece, upper);
            expand_strip<F>(weights[t].lower, piece, lower);
            begin_products();
            UNROLL for (int i = 0; i < 4; i += 2)
                group_mma(sums[t], upper[i], lower[i], upper[i + 1], lower[i + 1],
                          start + (4 * piece + i) * MATRIX_WORDS / 4);
            end_products<1>();
        }
        if (piece + 1 == F::PIECES) UNROLL for (auto &tile : sums) await_products(tile);
    }
};
#else
template <class F>
struct Columns {
    static constexpr int TILE_VALUES = F::PIECES * PIECE_VALUES;
    u16 values[ROW_TILES][TILE_VALUES];

    DEVICE void start_copy(const Job &job, int step, int r) {
        if (const int own = 8 * threadIdx.x; own < TILE_VALUES)
            start_copy16(values[r] + own, row_tile(job, r) + step * TILE_VALUES + own);
    }

    static DEVICE void await() { sync_copies(); }

    DEVICE void multiply(const Step<F> (&weights)[TILES], int piece, Sums &sums) const {
        const auto input = [&](int r) { return values[r] + piece * PIECE_VALUES + 8 * lane_id(); };
        multiply_piece(weights, piece, input, expand_strip<F>, sums);
    }
};
#endif
