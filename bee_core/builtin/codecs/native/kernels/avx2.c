// The kernels for AVX2 with FMA and F16C. They wait for memory, so AVX-512 would add little.
#include "codecs.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#include "lanes.h"

INLINE floats load_halves(const uint16_t *at) { return _mm256_cvtph_ps(AT(__m128i, at)); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE ints shuffle_bytes(const int8_t *table, ints picks) {
    __m256i twice = _mm256_broadcastsi128_si256(AT(__m128i, table));
    return (ints)_mm256_shuffle_epi8(twice, (__m256i)picks);
}

#define TABLES bee_codecs_avx2
#include "tables.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#else
const codec_tables bee_codecs_avx2 = {0};
#endif
