// The float kernels in the compiler's own vectors, for any processor.
#include "vocabulary.h"

#define TABLE bee_floats_portable
#define LANES 4
#define WIDE 4

typedef float vec __attribute__((vector_size(16)));
typedef uint32_t ivec __attribute__((vector_size(16)));

INLINE vec splat(float x) { return (vec){x, x, x, x}; }
INLINE vec fused(vec a, vec b, vec c) { return a * b + c; }
INLINE ivec choose(ivec mask, ivec yes, ivec no) { return (yes & mask) | (no & ~mask); }
INLINE vec larger(vec a, vec b) { return (vec)choose((ivec)(a > b), (ivec)a, (ivec)b); }
INLINE vec smaller(vec a, vec b) { return (vec)choose((ivec)(a < b), (ivec)a, (ivec)b); }

INLINE vec swap(vec x, int distance) {
    return (vec){x[distance], x[1 ^ distance], x[2 ^ distance], x[3 ^ distance]};
}

// Halves here are finite. Both conversions handle subnormal ones by adding a power of two whose
// last bit is theirs, so that no float is ever denormal.
enum { REBIAS = (127 - 15) << 23 };

INLINE vec load_halves(const uint16_t *from) {
    const ivec halves = {from[0], from[1], from[2], from[3]};
    const ivec normal = ((halves & 0x7FFF) << 13) + REBIAS;
    const vec subnormal = (vec)(normal + (1 << 23)) - splat(0x1p-14f);
    const ivec magnitude = choose((ivec)((halves & 0x7C00) == 0), (ivec)subnormal, normal);
    return (vec)(magnitude | (halves & 0x8000) << 16);
}

INLINE void store_halves(uint16_t *to, vec x) {
    const ivec bits = (ivec)x & 0x7FFFFFFF;
    const ivec normal = (bits - REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13;  // Ties go to even.
    const ivec subnormal = (ivec)((vec)bits + splat(0.5f)) - (ivec)splat(0.5f);
    const ivec magnitude = choose((ivec)((vec)bits < splat(0x1p-14f)), subnormal, normal);
    const ivec halves = magnitude | ((ivec)x >> 16 & 0x8000);
    for (int lane = 0; lane < LANES; lane++) to[lane] = (uint16_t)halves[lane];
}

#include "kernels.h"
