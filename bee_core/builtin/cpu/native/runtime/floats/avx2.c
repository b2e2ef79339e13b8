// The float kernels in AVX2, with FMA and F16C.
#include "vocabulary.h"

#if defined(__x86_64__)
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

#define TABLE bee_floats_avx2
#define LANES 8
#define WIDE 2

typedef float vec __attribute__((vector_size(32)));
typedef uint32_t ivec __attribute__((vector_size(32)));

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }

INLINE vec swap(vec x, int distance) {
    if (distance == 1) return _mm256_permute_ps(x, 0xB1);
    if (distance == 2) return _mm256_permute_ps(x, 0x4E);
    return _mm256_permute2f128_ps(x, x, 1);
}

INLINE vec load_halves(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE void store_halves(uint16_t *to, vec x) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels.h"

END_TARGET
#endif
