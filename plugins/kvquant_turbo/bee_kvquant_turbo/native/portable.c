// The kernels for any little-endian CPU, in whatever vectors the compiler finds.
#include <math.h>
#include <string.h>

#include "turbo.h"

#define LANES 4
#include "vectors.h"

typedef VECTOR(uint16_t) byte_pairs;

INLINE words look_up(words table, words indices) {
    bytes found = {0};
    for (int i = 0; i < 4 * LANES; i++) found[i] = ((bytes)table)[((bytes)indices)[i]];
    return (words)found;
}

INLINE shorts dot2(words u, words s) {
    shorts low = (shorts)((byte_pairs)s << 8) >> 8, high = (shorts)s >> 8;
    return ((shorts)u & 0xFF) * low + ((shorts)u >> 8) * high;
}

INLINE ints dot8(ints sums, words u0, words s0, words u1, words s1) {
    words fours = (words)(dot2(u0, s0) + dot2(u1, s1));
    return sums + ((ints)(fours << 16) >> 16) + ((ints)fours >> 16);
}

// For finite halves. Subnormal ones go through an integer, as subnormal floats may read as zero.
INLINE floats load_halves(const uint16_t *halves) {
    words bits = {halves[0], halves[1], halves[2], halves[3]}, size = bits & 0x7FFF;
    words normal = (size << 13) + (112 << 23), is_normal = (words)(size >= 0x400);
    words subnormal = (words)(to_floats((ints)size) * 0x1p-24f);
    return (floats)((normal & is_normal) | (subnormal & ~is_normal) | (bits >> 15 << 31));
}

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

INLINE floats larger(floats a, floats b) {
    ints first = a > b;
    return (floats)(((ints)a & first) | ((ints)b & ~first));
}

INLINE shorts smaller_shorts(shorts a, shorts b) {
    shorts first = a < b;
    return (a & first) | (b & ~first);
}

#define KERNELS turbo_portable
#include "kernels.h"
