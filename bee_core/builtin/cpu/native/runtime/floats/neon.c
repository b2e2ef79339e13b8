// The float kernels in NEON.
#include "vocabulary.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define TABLE bee_floats_neon
#define LANES 4
#define WIDE 4

typedef float32x4_t vec;
typedef uint32x4_t ivec;

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec swap(vec x, int distance) { return distance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2); }

INLINE vec load_halves(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_halves(uint16_t *to, vec x) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

#include "kernels.h"
#endif
