// The float kernels in AVX-512.
#include "vocabulary.h"

#if defined(__x86_64__)
#ifdef BEE_SIMDE  // Tests emulate the instructions where the CPU lacks them.
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl")
#endif

#define TABLE bee_floats_avx512
#define LANES 16
#define WIDE 4

typedef float vec __attribute__((vector_size(64)));
typedef uint32_t ivec __attribute__((vector_size(64)));

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }

INLINE vec swap(vec x, int distance) {
    const ivec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_ps((__m512i)(lanes ^ (uint32_t)distance), x);
}

INLINE vec load_halves(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void store_halves(uint16_t *to, vec x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels.h"

#ifndef BEE_SIMDE
END_TARGET
#endif
#endif
