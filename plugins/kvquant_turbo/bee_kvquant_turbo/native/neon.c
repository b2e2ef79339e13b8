// The kernels for NEON with the dot-product extension.
#include "turbo.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define LANES 4
#include "vectors.h"

INLINE words look_up(words table, words indices) {
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

INLINE ints dot8(ints sums, words u0, words s0, words u1, words s1) {
    int32x4_t first = vdotq_s32((int32x4_t)sums, (int8x16_t)u0, (int8x16_t)s0);
    return (ints)vdotq_s32(first, (int8x16_t)u1, (int8x16_t)s1);
}

INLINE floats load_halves(const uint16_t *halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats larger(floats a, floats b) { return vmaxq_f32(a, b); }
INLINE shorts smaller_shorts(shorts a, shorts b) { return vminq_s16(a, b); }

#define KERNELS turbo_neon
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#else
const turbo_kernels turbo_neon = {0};
#endif
