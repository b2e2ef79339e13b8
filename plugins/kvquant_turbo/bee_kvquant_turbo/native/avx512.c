// The kernels for AVX-512 with VNNI.
#include "turbo.h"

#if defined(__x86_64__)
#include <math.h>
#include <string.h>

#if defined(BEE_SIMDE)  // Emulated, for tests on a machine without it.
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#else
#include <immintrin.h>
#endif

#if defined(BEE_SIMDE)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512vnni")
#endif

#define LANES 16
#include "vectors.h"

INLINE words look_up(words table, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE ints dot8(ints sums, words u0, words s0, words u1, words s1) {
    __m512i first = _mm512_dpbusd_epi32((__m512i)sums, (__m512i)u0, (__m512i)s0);
    return (ints)_mm512_dpbusd_epi32(first, (__m512i)u1, (__m512i)s1);
}

INLINE floats load_halves(const uint16_t *halves) {
#if defined(BEE_SIMDE)  // It lacks the full-width conversion.
    __m256 parts[2];
    for (int i = 0; i < 2; i++) parts[i] = _mm256_cvtph_ps(AT(__m128i, halves + 8 * i));
    return AT(floats, parts);
#else
    return _mm512_cvtph_ps(AT(__m256i, halves));
#endif
}

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }

INLINE shorts smaller_shorts(shorts a, shorts b) {
    return (shorts)_mm512_min_epi16((__m512i)a, (__m512i)b);
}

#define KERNELS turbo_avx512
#include "kernels.h"

#if defined(__clang__) && !defined(BEE_SIMDE)
#pragma clang attribute pop
#endif
#else
const turbo_kernels turbo_avx512 = {0};
#endif
