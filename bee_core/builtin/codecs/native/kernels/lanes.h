// Vectors of LANES 32-bit lanes. An instruction set's file adds load_halves, multiply_add and
// shuffle_bytes, in which each byte picks one of the 16 in a table.
#pragma once

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// The vector at any address, to be read or written.
#define AT(type, address) \
    (((struct __attribute__((packed, may_alias)) { type at; } *)(address))->at)

typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE float total(floats lanes) {
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    }
    return lanes[0];
}

// Normal halves round to nearest even; what would overflow is clamped.
INLINE uint16_t narrow(float value) {
    union {
        float real;
        uint32_t bits;
    } size = {fabsf(value) < 65504 ? fabsf(value) : 65504};
    int sign = value < 0 ? 0x8000 : 0;
    if (size.real < 0x1p-14f) return sign | (int)(size.real * 0x1p24f + 0.5f);
    return sign | (size.bits - (112 << 23) + 0xFFF + (size.bits >> 13 & 1)) >> 13;
}
