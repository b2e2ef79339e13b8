// The weight kernels for x86 with AVX2, FMA and F16C.
//
// Byte products come as pairs in 16 bits, and some CPUs start only one multiplication a cycle. So
// sums stay in 16 bits for as long as they can, and one multiplication both widens and weighs them.
#include <string.h>

#include "targets.h"
#include "types.h"

#if BEE_HAS_X86
#include <immintrin.h>
BEGIN_TARGET("avx2,fma,f16c")

#define LANES 8
#define TILE_INPUTS 4
#define FLOAT_ROWS 4
#define PAIR_SUMS 1
#define SETTLE(vector) __asm__ volatile("" : "+x"(vector))
#define TABLES bee_weights_avx2
#include "vectors.h"

INLINE int operand_zero(scheme s) { return s.zero; }

INLINE ints dot(ints partial, words codes, const int8_t *inputs, int step, scheme s) {
    __m256i weights = (__m256i)codes, four = _mm256_set1_epi32(load_int(inputs + 4 * step));
    if (s.peak > 64) {  // Offset to unsigned, a pair would saturate: move the signs to the inputs.
        four = _mm256_sign_epi8(four, weights);
        weights = _mm256_abs_epi8(weights);
    }
    partial = (ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16(weights, four));
    SETTLE(partial);
    return partial;
}

INLINE ints multiply_pairs(shorts a, shorts b) {
    return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE words shuffle(words table, words indices) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE words repeat16(const void *source) {
    return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128(source));
}

// The gather instruction is slow on many CPUs. A broadcast from memory and a blend are not.
INLINE __m256i entry(const void *table, uint64_t index) {
    return _mm256_set1_epi32(load_int((const uint32_t *)table + index));
}

INLINE __m256i two_entries(const void *table, uint64_t indices) {
    return _mm256_blend_epi32(entry(table, (uint32_t)indices), entry(table, indices >> 32), 0xaa);
}

// Quarter i of the result is that of `parts[i]`.
INLINE __m256i join_quarters(__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_blend_epi32(_mm256_blend_epi32(a, b, 0xcc), _mm256_blend_epi32(c, d, 0xcc), 0xf0);
}

INLINE words gather(const void *table, int count, words indices) {
    uint64_t two[4];
    memcpy(two, &indices, sizeof two);
    __asm__("" : "+m"(two));  // Through memory: extracting lanes costs more.
    return (words)join_quarters(two_entries(table, two[0]), two_entries(table, two[1]),
                                two_entries(table, two[2]), two_entries(table, two[3]));
}

INLINE __m256i pair_entry(const void *table, uint32_t index) {
    return _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)((const uint64_t *)table + index)));
}

INLINE void gather_pairs(const void *table, words indices, words out[2]) {
    uint32_t at[8];
    memcpy(at, &indices, sizeof at);
    __asm__("" : "+m"(at));
    __m256 parts[2];
    UNROLLED for (int i = 0; i < 2; i++) {
        parts[i] = (__m256)join_quarters(
            pair_entry(table, at[2 * i]), pair_entry(table, at[2 * i + 1]),
            pair_entry(table, at[2 * i + 4]), pair_entry(table, at[2 * i + 5]));
    }
    out[0] = (words)_mm256_shuffle_ps(parts[0], parts[1], 0x88);
    out[1] = (words)_mm256_shuffle_ps(parts[0], parts[1], 0xdd);
}

INLINE floats load_halves(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }

INLINE floats low_halves(words lanes) {
    __m256i low = (__m256i)(lanes & 0xffff);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE void load_transposed(const uint8_t *first_row, size_t stride, words out[4]) {
    __m256i rows[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        __m128i low = _mm_loadu_si128((const void *)(first_row + i * stride));
        __m128i high = _mm_loadu_si128((const void *)(first_row + (i + 4) * stride));
        rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
    }
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (words)_mm256_unpacklo_epi64(a, b);
    out[1] = (words)_mm256_unpackhi_epi64(a, b);
    out[2] = (words)_mm256_unpacklo_epi64(c, d);
    out[3] = (words)_mm256_unpackhi_epi64(c, d);
}

#include "kernels.h"

END_TARGET
#endif
