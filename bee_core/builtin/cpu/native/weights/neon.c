// The weight kernels for 64-bit Arm with the byte dot product, which every Apple chip has.
//
// Both operands are signed, so zeros come off the codes and runs need no start. One load brings
// the inputs of four steps, and the instruction picks a step from them.
#include <string.h>

#include "targets.h"
#include "types.h"

#if BEE_HAS_NEON
#include <arm_neon.h>
#if !defined(__ARM_FEATURE_DOTPROD) && defined(__clang__)
BEGIN_TARGET("dotprod")
#elif !defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define LANES 4
#define TILE_INPUTS 6
#define FUSED_INPUTS 10
#define REGISTERS 32
#define PAIR_SUMS 0
#define SETTLE(vector) __asm__ volatile("" : : "w"(vector))
#define TABLES bee_weights_neon
#include "vectors.h"

INLINE int operand_zero(scheme s) { return 0; }

INLINE run_sums dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s) {
    int32x4_t sums = (int32x4_t)partial;
    int8x16_t weights = (int8x16_t)codes, sixteen = vld1q_s8(inputs + step / 4 * 16);
    switch (step % 4) {  // The lane must be a literal.
        case 0: return (ints)vdotq_laneq_s32(sums, weights, sixteen, 0);
        case 1: return (ints)vdotq_laneq_s32(sums, weights, sixteen, 1);
        case 2: return (ints)vdotq_laneq_s32(sums, weights, sixteen, 2);
        default: return (ints)vdotq_laneq_s32(sums, weights, sixteen, 3);
    }
}

INLINE ints add_pairs(ints sums, shorts a, shorts b) {
    int16x4_t pair = vget_low_s16((int16x8_t)b);
    int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)a), pair, 0);
    return (ints)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)a, 16), pair, 1);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE floats add_neighbours(floats a, floats b) {
    return (floats)vpaddq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE words shuffle(words table, words indices) {
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

INLINE words repeat16(const void *source) { return load_words(source); }

INLINE void gather(const codebook *grid, int count, const void *indices, words out[2]) {
    EACH(i, 2) out[i] = gather_by_lane(grid->values, 4, indices, i, count <= 256);
}

INLINE void gather_pairs(const codebook *grid, int count, const void *indices, words out[4]) {
    EACH(i, 2) {
        uint32x2_t found[LANES];
        EACH(lane, LANES) {
            size_t index = lane_index(indices, lane, i, false);
            found[lane] = vld1_u32((const uint32_t *)grid->values + 2 * index);
        }
        uint32x4_t low = vcombine_u32(found[0], found[1]), high = vcombine_u32(found[2], found[3]);
        out[2 * i] = (words)vuzp1q_u32(low, high);
        out[2 * i + 1] = (words)vuzp2q_u32(low, high);
    }
}

INLINE words negate_flagged(words lanes, words flags, uint32_t bits) {
    uint8x16_t flagged = vtstq_u8((uint8x16_t)flags, (uint8x16_t)splat(bits));
    return (words)vbslq_s8(flagged, vnegq_s8((int8x16_t)lanes), (int8x16_t)lanes);
}

INLINE floats load_halves(const void *source) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(source)));
}

INLINE floats low_halves(words lanes) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)lanes)));
}

INLINE void load_transposed(const uint8_t *first_row, size_t stride, words out[4]) {
    uint32x4_t rows[4];
    EACH(i, 4) rows[i] = (uint32x4_t)load_words(first_row + i * stride);
    uint32x4_t a = vzip1q_u32(rows[0], rows[2]), b = vzip1q_u32(rows[1], rows[3]);
    uint32x4_t c = vzip2q_u32(rows[0], rows[2]), d = vzip2q_u32(rows[1], rows[3]);
    out[0] = (words)vzip1q_u32(a, b);
    out[1] = (words)vzip2q_u32(a, b);
    out[2] = (words)vzip1q_u32(c, d);
    out[3] = (words)vzip2q_u32(c, d);
}

#include "kernels.h"

#ifndef __ARM_FEATURE_DOTPROD
END_TARGET
#endif
#endif
