// The kernels for any little-endian CPU, in whatever vectors the compiler finds.
#include "codecs.h"

#define LANES 4
#include "lanes.h"

// A finite half is its mantissa times a power of two. No step makes a subnormal float.
INLINE floats load_halves(const uint16_t *at) {
    ints bits = {at[0], at[1], at[2], at[3]}, exponent = bits >> 10 & 31;
    ints mantissa = (bits & 0x3FF) | ((exponent > 0) & 0x400), is_negative = bits >= 0x8000;
    floats power = (floats)((exponent - (exponent == 0) + 102) << 23);
    return __builtin_convertvector((mantissa ^ is_negative) - is_negative, floats) * power;
}

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

INLINE ints shuffle_bytes(const int8_t *table, ints picks) {
    bytes picked = (bytes)picks;
    for (int i = 0; i < 4 * LANES; i++) picked[i] = table[picked[i]];
    return (ints)picked;
}

#define TABLES bee_codecs_portable
#include "tables.h"
