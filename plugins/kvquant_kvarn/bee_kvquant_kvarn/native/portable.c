// The kernels for any little-endian CPU, in whatever vectors the compiler finds.
#include "kvarn.h"

#define LANES 4
#define SIGNED_CODES false
#define KERNELS kvarn_portable
#include "vectors.h"

INLINE ints dot4(words codes, words factors) {
    ints sums = {0};
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
        sums += (ints)(codes >> shift & 0xFF) * ((ints)(factors << (24 - shift)) >> 24);
    }
    return sums;
}

INLINE ints dot8(ints sums, words codes0, words factors0, words codes1, words factors1) {
    return sums + dot4(codes0, factors0) + dot4(codes1, factors1);
}

// Through the integer significand, since subnormal floats may read as zero.
INLINE floats load_halves(const uint16_t *halves) {
    const ints bits = {halves[0], halves[1], halves[2], halves[3]};
    const ints exponent = bits >> 10 & 31, subnormal = exponent == 0;  // -1 where it is.
    const floats unit = (floats)((words)(exponent - subnormal + 102) << 23 | (words)bits >> 15 << 31);
    return as_floats((bits & 1023) | (1024 & ~subnormal)) * unit;
}

#include "kernels.h"
