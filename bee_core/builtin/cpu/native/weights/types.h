// The weight types, and the few integer schemes into which the quantised ones decode.
//
// Every quantised weight is  scale * factor * (code - zero) - min_scale * min,  with a float scale
// and min_scale for each block of columns, and an integer factor and min for each group in it.
// Inputs are rounded to 8 bits with one scale for the same block. A block's product is therefore
// one integer, whatever tile sums it, and floats are only added from block to block, in order.
#ifndef BEE_WEIGHT_TYPES_H
#define BEE_WEIGHT_TYPES_H

#include <stdbool.h>
#include <stdint.h>

#include "weights.h"

typedef struct {
    int block;  // Columns that share a scale.
    int group;  // Columns that share a factor and a min.
    int zero;   // The code of 0. Full bytes are signed, and have none.
    int peak;   // The greatest |code - zero|.
    bool mins;
    // Each 16 columns are transposed as a 4 x 4 matrix, in the codes and in the inputs alike. A
    // step of 2-bit codes is then the same bits of four bytes.
    bool transposed;
} scheme;

static inline int transposed_column(int i) { return (i & ~15) | (i & 3) << 2 | (i >> 2 & 3); }

// Named for the block (tiny, small, medium, large, or fine: large with small groups) and a code's bits.
// name, block, group, zero, peak, mins and, optionally, transposed
#define BEE_SCHEMES(X)                                \
    X(tiny5, 16, 16, 16, 16, false)                   \
    X(small5, 32, 32, 16, 16, false)                  \
    X(small5_min, 32, 32, 0, 31, true)                \
    X(small8, 32, 32, 0, 128, false)                  \
    X(medium2, 128, 32, 1, 2, false)                  \
    X(medium2_transposed, 128, 32, 1, 2, false, true) \
    X(large4_min, 256, 32, 0, 15, true)               \
    X(large5_min, 256, 32, 0, 31, true)               \
    X(large6, 256, 32, 32, 32, false)                 \
    X(large8, 256, 32, 0, 128, false)                 \
    X(fine2_min, 256, 16, 0, 3, true)                 \
    X(fine6, 256, 16, 32, 32, false)                  \
    X(fine7, 256, 16, 64, 43, false)

// name, decoder, scheme, columns and bytes of a block in the file, where its 32-bit words begin,
// and whether it is fused: unrolled, with a kernel that decodes in registers. That pays for common
// types, unless looking up a grid takes most of the time anyway.
#define BEE_QUANTISED_TYPES(X)                            \
    X(Q4_0, q4_0, small5, 32, 18, 2, true)                \
    X(Q4_1, q4_1, small5_min, 32, 20, 0, false)           \
    X(Q5_0, q5_0, small5, 32, 22, 2, true)                \
    X(Q5_1, q5_1, small5_min, 32, 24, 0, true)            \
    X(Q8_0, q8_0, small8, 32, 34, 2, true)                \
    X(Q1_0, q1_0, small5, 128, 18, 2, false)              \
    X(Q2_0, q2_0, small5, 64, 18, 2, false)               \
    X(PQ2_0, pq2_0, medium2_transposed, 128, 34, 2, true) \
    X(PTQ1_0, ptq1_0, medium2, 128, 28, 0, true)          \
    X(MXFP4, mxfp4, small5, 32, 17, 1, true)              \
    X(NVFP4, nvfp4, tiny5, 64, 36, 0, false)              \
    X(IQ4_NL, iq4_nl, small8, 32, 18, 2, true)            \
    X(Q2_K, q2_k, fine2_min, 256, 84, 0, true)            \
    X(Q3_K, q3_k, fine6, 256, 110, 0, true)               \
    X(Q4_K, q4_k, large4_min, 256, 144, 0, true)          \
    X(Q5_K, q5_k, large5_min, 256, 176, 0, true)          \
    X(Q6_K, q6_k, fine6, 256, 210, 0, true)               \
    X(IQ4_XS, iq4_xs, large8, 256, 136, 0, true)          \
    X(TQ1_0, tq1_0, fine6, 256, 54, 0, false)             \
    X(TQ2_0, tq2_0, large6, 256, 66, 0, false)            \
    X(IQ1_S, iq1_s, large6, 256, 50, 2, false)            \
    X(IQ1_M, iq1_m, fine6, 256, 56, 0, false)             \
    X(IQ2_XXS, iq2_xxs, fine7, 256, 66, 2, FUSED_GRIDS)   \
    X(IQ2_XS, iq2_xs, fine7, 256, 74, 2, FUSED_GRIDS)     \
    X(IQ2_S, iq2_s, fine7, 256, 82, 2, FUSED_GRIDS)       \
    X(IQ3_XXS, iq3_xxs, large6, 256, 98, 2, FUSED_GRIDS)  \
    X(IQ3_S, iq3_s, large6, 256, 110, 2, FUSED_GRIDS)

// name, loader, bytes
#define BEE_FLOAT_TYPES(X) X(F32, f32, 4) X(F16, f16, 2) X(BF16, bf16, 2) X(F8_E4M3, f8_e4m3, 1)

#define BEE_TYPE_ID(name, ...) TYPE_##name,
enum { BEE_QUANTISED_TYPES(BEE_TYPE_ID) BEE_FLOAT_TYPES(BEE_TYPE_ID) TYPE_COUNT };

#define BEE_FORMAT_ID(name, ...) FORMAT_##name,
enum { FORMAT_FLOATS, BEE_SCHEMES(BEE_FORMAT_ID) };

#define MAX_BLOCK_BYTES 210

// Packed matrices have a multiple of this many rows, so that their size is the same everywhere.
#define PADDED_ROWS 32

// The values that a type's indices stand for. See `bee_set_codebook`.
//
// A grid has few distinct values, so its points are also kept in 16 bits, which a permutation can
// look up. Each of a point's four nibbles stands for one of its first four coordinates and, where
// it has eight, for one of the last four too.
#define MAX_POINTS 2048
typedef struct {
    _Alignas(64) int8_t values[8 * MAX_POINTS];
    uint16_t points[MAX_POINTS];
    int8_t levels[2][16];  // What a nibble means in the first four coordinates, and in the last.
} codebook;
extern codebook bee_codebooks[TYPE_COUNT] __attribute__((visibility("hidden")));

// One instruction set's tables, by type: packed, then in place.
typedef bee_weight_kernels kernel_tables[TYPE_COUNT][2];

#endif
