// The kernels for AVX-512 with VNNI. With BEE_SIMDE they build for any x86, to be tested there.
#include "kvarn.h"

#if defined(__x86_64__)
#include <math.h>
#include <string.h>

#if defined(BEE_SIMDE)
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#elif defined(__clang__)
#include <immintrin.h>
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni"))), \
                             apply_to = function)
#else
#include <immintrin.h>
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512vnni")
#endif

#define LANES 16
#define SIGNED_CODES false
#define KERNELS kvarn_avx512
#include "vectors.h"

INLINE ints dot8(ints sums, words codes0, words factors0, words codes1, words factors1) {
    const __m512i half = _mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes0, (__m512i)factors0);
    return (ints)_mm512_dpbusd_epi32(half, (__m512i)codes1, (__m512i)factors1);
}

INLINE floats load_halves(const uint16_t *halves) {
#if defined(BEE_SIMDE)  // It converts only eight at a time.
    const __m256 both[2] = {_mm256_cvtph_ps(AT(__m128i, halves)),
                            _mm256_cvtph_ps(AT(__m128i, halves + 8))};
    return AT(floats, both);
#else
    return _mm512_cvtph_ps(AT(__m256i, halves));
#endif
}

#include "kernels.h"

#if defined(__clang__) && !defined(BEE_SIMDE)
#pragma clang attribute pop
#endif
#else
const kvarn_kernels kvarn_avx512 = {0};
#endif
