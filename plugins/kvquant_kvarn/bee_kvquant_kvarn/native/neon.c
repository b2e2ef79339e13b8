// The kernels for NEON with the dot-product extension.
#include "kvarn.h"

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
#define SIGNED_CODES true
#define KERNELS kvarn_neon
#include "vectors.h"

INLINE ints dot8(ints sums, words codes0, words factors0, words codes1, words factors1) {
    const int32x4_t half = vdotq_s32((int32x4_t)sums, (int8x16_t)codes0, (int8x16_t)factors0);
    return (ints)vdotq_s32(half, (int8x16_t)codes1, (int8x16_t)factors1);
}

INLINE floats load_halves(const uint16_t *halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#else
const kvarn_kernels kvarn_neon = {0};
#endif
