// The kernels for AVX2 with F16C.
#include "kvarn.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define LANES 8
#define SIGNED_CODES false
#define KERNELS kvarn_avx2
#include "vectors.h"

INLINE ints dot8(ints sums, words codes0, words factors0, words codes1, words factors1) {
    const __m256i first = _mm256_maddubs_epi16((__m256i)codes0, (__m256i)factors0);
    const __m256i second = _mm256_maddubs_epi16((__m256i)codes1, (__m256i)factors1);
    return sums + (ints)_mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(1));
}

INLINE floats load_halves(const uint16_t *halves) { return _mm256_cvtph_ps(AT(__m128i, halves)); }

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#else
const kvarn_kernels kvarn_avx2 = {0};
#endif
