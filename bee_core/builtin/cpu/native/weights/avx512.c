// The weight kernels for x86 with AVX-512 and its byte dot product (VNNI).
//
// A tile of 2 panels and 6 inputs keeps 12 independent sums in flight, which covers the latency of
// two dot products a cycle, and 12 more for the block. With BEE_SIMDE it builds for any CPU.
#include <string.h>

#include "targets.h"
#include "types.h"

#if BEE_HAS_X86
#ifdef BEE_SIMDE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#define SETTLE(vector)
#else
#include <immintrin.h>
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define SETTLE(vector) __asm__ volatile("" : : "v"(vector))
#endif

#define LANES 16
#define TILE_INPUTS 6
#define FUSED_INPUTS 16
#define REGISTERS 32
#define PAIR_SUMS 0
#define STAGED_PREFETCH 1
#define TABLES bee_weights_avx512
#include "vectors.h"

INLINE int operand_zero(scheme s) { return has_full_bytes(s) ? 128 : s.zero; }

INLINE run_sums dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s) {
    __m512i four = _mm512_set1_epi32(load_int(inputs + 4 * step));
    partial = (ints)_mm512_dpbusd_epi32((__m512i)partial, (__m512i)codes, four);
    SETTLE(partial);
    return partial;
}

INLINE ints add_pairs(ints sums, shorts a, shorts b) {
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE words shuffle(words table, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE words repeat16(const void *source) {
    return (words)_mm512_broadcast_i32x4(_mm_loadu_si128(source));
}

// Permuting looks up 32 entries at once, which beats loading lane by lane in a small table. The
// indices' higher bits are ignored.
INLINE words permute(const void *table, int count, words indices) {
    const __m512i *parts = table;
    __m512i found[16], at = (__m512i)indices;
    EACH(i, count / 32) {
        found[i] = _mm512_permutex2var_epi32(parts[2 * i], at, parts[2 * i + 1]);
    }
    EACH(level, 4) {
        __mmask16 upper = _mm512_test_epi32_mask(at, _mm512_set1_epi32(32 << level));
        EACH(i, count / 64 >> level) {
            found[i] = _mm512_mask_blend_epi32(upper, found[2 * i], found[2 * i + 1]);
        }
    }
    return (words)found[0];
}

INLINE void gather(const void *table, int count, const void *indices, words out[2]) {
    EACH(i, 2) out[i] = permute(table, count, load_words(indices) >> (count <= 256 ? 8 : 16) * i);
}

#ifdef BEE_SIMDE  // It lacks these instructions at full width.
INLINE __m512i gather8(const void *table, __m256i indices) {
    int64_t found[8];
    for (int i = 0; i < 8; i++) found[i] = ((const int64_t *)table)[load_int((int *)&indices + i)];
    return _mm512_loadu_si512(found);
}

INLINE floats widen_halves(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return (floats)load_words(parts);
}
#else
INLINE __m512i gather8(const void *table, __m256i indices) {
    return _mm512_i32gather_epi64(indices, table, 8);
}

INLINE floats widen_halves(__m256i halves) { return _mm512_cvtph_ps(halves); }
#endif

INLINE void gather_pairs(const void *table, const void *indices, words out[4]) {
    const ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    EACH(i, 2) {
        __m512i at = (__m512i)(load_words(indices) >> 16 * i & 0xffff);
        __m512i low = gather8(table, _mm512_castsi512_si256(at));
        __m512i high = gather8(table, _mm512_extracti64x4_epi64(at, 1));
        out[2 * i] = (words)_mm512_permutex2var_epi32(low, (__m512i)even, high);
        out[2 * i + 1] = (words)_mm512_permutex2var_epi32(low, (__m512i)(even + 1), high);
    }
}

INLINE floats load_halves(const void *source) { return widen_halves(_mm256_loadu_si256(source)); }

INLINE floats low_halves(words lanes) {
    typedef uint16_t halves __attribute__((vector_size(32)));
    return widen_halves((__m256i) __builtin_convertvector(lanes, halves));
}

INLINE void load_transposed(const uint8_t *first_row, size_t stride, words out[4]) {
    __m512i rows[4];
    EACH(i, 4) {
        __m128i quarters[4];
        EACH(j, 4) quarters[j] = _mm_loadu_si128((const void *)(first_row + (4 * j + i) * stride));
        rows[i] = _mm512_inserti32x4(_mm512_castsi128_si512(quarters[0]), quarters[1], 1);
        rows[i] = _mm512_inserti32x4(_mm512_inserti32x4(rows[i], quarters[2], 2), quarters[3], 3);
    }
    __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]);
    __m512i b = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]);
    __m512i d = _mm512_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (words)_mm512_unpacklo_epi64(a, b);
    out[1] = (words)_mm512_unpackhi_epi64(a, b);
    out[2] = (words)_mm512_unpacklo_epi64(c, d);
    out[3] = (words)_mm512_unpackhi_epi64(c, d);
}

#include "kernels.h"

#ifndef BEE_SIMDE
END_TARGET
#endif
#endif
