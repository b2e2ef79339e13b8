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
#define SETTLE(vector) __asm__ volatile("" : : "x"(vector))
#define TABLES bee_weights_avx2
#include "vectors.h"

INLINE int operand_zero(scheme s) { return s.peak > 64 ? 128 : s.zero; }

INLINE run_sums dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s) {
    __m256i four = _mm256_set1_epi32(load_int(inputs + 4 * step));
    partial += (shorts)_mm256_maddubs_epi16((__m256i)codes, four);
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

// The gather instruction is slow on many CPUs. Inserting from memory, lane by lane, is not.
INLINE void insert_entry(__m128 halves[2], int lane, const void *table, size_t index) {
    typedef float entry __attribute__((may_alias));
    float found = ((const entry *)table)[index];
    if (lane % 4 == 0) {
        halves[lane / 4] = _mm_set_ss(found);
    } else {
        halves[lane / 4][lane % 4] = found;
    }
    SETTLE(halves[lane / 4]);
}

// Indices reach the integer registers through memory: extracting lanes costs more.
typedef union {
    words vector;
    uint32_t lanes[LANES];
} spilled;

INLINE words gather(const void *table, int count, words indices) {
    spilled at = {indices};
    __asm__("" : "+m"(at));
    __m128 halves[2];
    EACH(lane, LANES) insert_entry(halves, lane, table, at.lanes[lane]);
    return (words)_mm256_set_m128(halves[1], halves[0]);
}

// Loads set the pace, so each brings two indices, which x86 can take from a register by name.
INLINE void gather_bytes(const void *table, const uint8_t *indices, words out[4]) {
    EACH(pair, 2) {
        __m128 first[2], second[2];
        EACH(lane, LANES) {
            uint16_t two;
            memcpy(&two, indices + 4 * lane + 2 * pair, sizeof two);
            size_t low, high;
            __asm__("movzbl %b2, %k0; movzbl %h2, %k1" : "=&r"(low), "=Q"(high) : "Q"((uint32_t)two));
            insert_entry(first, lane, table, low);
            insert_entry(second, lane, table, high);
        }
        out[2 * pair] = (words)_mm256_set_m128(first[1], first[0]);
        out[2 * pair + 1] = (words)_mm256_set_m128(second[1], second[0]);
    }
}

INLINE __m128 two_pairs(const uint64_t *table, const uint32_t at[2]) {
    __m128 first = (__m128)_mm_loadl_epi64((const void *)(table + at[0]));
    return _mm_loadh_pi(first, (const void *)(table + at[1]));
}

INLINE void gather_pairs(const void *table, words indices, words out[2]) {
    spilled at = {indices};
    __asm__("" : "+m"(at));
    __m256 a = _mm256_set_m128(two_pairs(table, at.lanes + 4), two_pairs(table, at.lanes));
    __m256 b = _mm256_set_m128(two_pairs(table, at.lanes + 6), two_pairs(table, at.lanes + 2));
    out[0] = (words)_mm256_shuffle_ps(a, b, 0x88);
    out[1] = (words)_mm256_shuffle_ps(a, b, 0xdd);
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
