// SIMDe lacks the 512-bit conversions of halves. These do each as two of F16C's.
#ifdef BEE_SIMDE
#include <simde/x86/avx512.h>
#include <string.h>

static inline simde__m512 widen_halves(__m256i halves) {
    const __m256 parts[] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    simde__m512 whole;
    memcpy(&whole, parts, sizeof whole);
    return whole;
}

static inline __m256i narrow_floats(simde__m512 whole) {
    __m256 parts[2];
    memcpy(parts, &whole, sizeof whole);
    return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], 0), _mm256_cvtps_ph(parts[0], 0));
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(halves) widen_halves(halves)
#define _mm512_cvtps_ph(floats, nearest) narrow_floats(floats)
#endif
