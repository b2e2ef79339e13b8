// Vectors of LANES 32-bit lanes. An instruction set's file adds:
//
//   dot8(sums, codes0, factors0, codes1, factors1)  Adds eight products of bytes to each lane. The
//                  factors are signed, and any four of the products add up to less than 2^15.
//   SIGNED_CODES   Whether dot8 reads the codes as signed too.
//   load_halves    LANES finite float16 values.
#pragma once

#include <stdbool.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

// The vector at any address, to be read or written.
#define AT(type, address) \
    (((struct __attribute__((packed, may_alias)) { type at; } *)(address))->at)

INLINE floats as_floats(ints values) { return __builtin_convertvector(values, floats); }

// To the nearest whole number, for values under 2^22.
INLINE ints nearest(floats values) { return (ints)(values + 0x1.8p23f) - 0x4B400000; }

INLINE floats larger(floats a, floats b) {
    const ints first = a > b;
    return (floats)(((ints)a & first) | ((ints)b & ~first));
}

// Folding in halves, which compilers turn into a few shuffles.
INLINE float sum_of_lanes(floats values) {
    float lanes[LANES];
    memcpy(lanes, &values, sizeof lanes);
    UNROLLED for (int half = LANES / 2; half; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

// The largest magnitude, from bits with the signs cleared, which order as integers do.
INLINE float largest_magnitude(const float *values, int count) {
    int32_t most = 0;
    for (int i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        most = (bits & INT32_MAX) > most ? bits & INT32_MAX : most;
    }
    float largest;
    memcpy(&largest, &most, sizeof largest);
    return largest;
}
