// The kernels for NEON.
#include "codecs.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES 4
#include "lanes.h"

INLINE floats load_halves(const uint16_t *at) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)));
}

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

INLINE ints shuffle_bytes(const int8_t *table, ints picks) {
    return (ints)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)picks);
}

#define TABLES bee_codecs_neon
#include "tables.h"
#else
const codec_tables bee_codecs_neon = {0};
#endif
