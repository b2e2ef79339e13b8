// The kernels for AVX2 with FMA and F16C.
#include "turbo.h"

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
#include "vectors.h"

INLINE words look_up(words table, words indices) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// Widening once for both products makes it three multiplies, not four: they share one port.
INLINE ints dot8(ints sums, words u0, words s0, words u1, words s1) {
    __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)u0, (__m256i)s0),
                                     _mm256_maddubs_epi16((__m256i)u1, (__m256i)s1));
    return sums + (ints)_mm256_madd_epi16(fours, _mm256_set1_epi16(1));
}

INLINE floats load_halves(const uint16_t *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves));
}

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }

INLINE shorts smaller_shorts(shorts a, shorts b) {
    return (shorts)_mm256_min_epi16((__m256i)a, (__m256i)b);
}

#define KERNELS turbo_avx2
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#else
const turbo_kernels turbo_avx2 = {0};
#endif
