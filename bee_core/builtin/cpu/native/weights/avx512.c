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
#define FUSED_GRIDS 1
// Staging gains on Zen 4 and 5, and loses on Ice Lake. BF16 tells those generations apart.
#define STAGED_PREFETCH __builtin_cpu_supports("avx512bf16")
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

INLINE floats add_neighbours(floats a, floats b) {
    const ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)even, b) +
           _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

INLINE words shuffle(words table, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE words repeat16(const void *source) {
    return (words)_mm512_broadcast_i32x4(_mm_loadu_si128(source));
}

// The short form of two points in each lane. A permutation looks up 64 entries at once, which beats
// the gather instruction on any grid. The indices' higher bits are ignored.
INLINE words short_points(const codebook *grid, int count, words indices) {
    const __m512i *parts = (const __m512i *)grid->points;
    __m512i found[MAX_POINTS / 64], at = (__m512i)indices;
    EACH(i, count / 64) found[i] = _mm512_permutex2var_epi16(parts[2 * i], at, parts[2 * i + 1]);
    EACH(level, 5) {
        __mmask32 upper = _mm512_test_epi16_mask(at, _mm512_set1_epi16(64 << level));
        EACH(i, count / 128 >> level) {
            found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
        }
    }
    return (words)found[0];
}

// The nibbles of each lane's first or second point, one to a byte.
INLINE words point_nibbles(words points, int which) {
    __m512i twice = (__m512i)arrange_bytes(points, which ? 0x03020302 : 0x01000100);
    return (words)_mm512_srlv_epi16(twice, _mm512_set1_epi32(4 << 16)) & 0x0f0f0f0f;
}

INLINE void gather(const codebook *grid, int count, const void *indices, words out[2]) {
    words at = count <= 256 ? arrange_bytes(load_words(indices), 0x01010000) : load_words(indices);
    words points = short_points(grid, count, at);
    EACH(i, 2) out[i] = shuffle(repeat16(grid->levels[0]), point_nibbles(points, i));
}

INLINE void gather_pairs(const codebook *grid, int count, const void *indices, words out[4]) {
    words points = short_points(grid, count, load_words(indices));
    EACH(i, 4) out[i] = shuffle(repeat16(grid->levels[i % 2]), point_nibbles(points, i / 2));
}

INLINE words negate_flagged(words lanes, words flags, uint32_t bits) {
    __mmask64 flagged = _mm512_test_epi8_mask((__m512i)flags, _mm512_set1_epi32(bits));
    return (words)_mm512_mask_sub_epi8((__m512i)lanes, flagged, (__m512i){0}, (__m512i)lanes);
}

#ifdef BEE_SIMDE  // It lacks this instruction at full width.
INLINE floats widen_halves(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return (floats)load_words(parts);
}
#else
INLINE floats widen_halves(__m256i halves) { return _mm512_cvtph_ps(halves); }
#endif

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
