// The weight kernels for x86 with AVX2, FMA and F16C.
//
// Byte products come as pairs in 16 bits, and some CPUs start only one multiplication a cycle. So
// sums stay in 16 bits for as long as they can, and one multiplication both widens and weighs them.
// Full-byte weights would fill 16 bits with one pair, so their inputs are fitted (arithmetic.h).
#include <string.h>

#include "targets.h"
#include "types.h"

#if BEE_HAS_X86
#include <immintrin.h>
BEGIN_TARGET("avx2,fma,f16c")

#define LANES 8
#define TILE_INPUTS 4
#define FUSED_INPUTS 10
#define REGISTERS 16
#define PAIR_SUMS 1
#define FITTED_INPUTS 1
#define FREE_HALVES 1
#define SETTLE(vector) __asm__ volatile("" : : "x"(vector))
#define TABLES bee_weights_avx2
#include "vectors.h"

INLINE int operand_zero(scheme s) { return has_full_bytes(s) ? 128 : s.zero; }

INLINE run_sums dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s) {
    __m256i four = _mm256_set1_epi32(load_int(inputs + 4 * step));
    __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, four);
    partial = (shorts)_mm256_add_epi16((__m256i)partial, pairs);  // It may wrap, unlike `+`.
    SETTLE(partial);
    return partial;
}

INLINE ints add_pairs(ints sums, shorts a, shorts b) {
    return sums + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE floats add_neighbours(floats a, floats b) {
    return (floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xd8);
}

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

// Loads set the pace, so one brings both indices. x86 can name a register's second byte.
INLINE void split_indices(const void *indices, int lane, bool narrow, size_t at[2]) {
    if (narrow) {
        uint32_t both = load_int((const uint32_t *)indices + lane);
        __asm__("movzbl %b2, %k0; movzbl %h2, %k1" : "=&r"(at[0]), "=Q"(at[1]) : "Q"(both));
    } else {
        EACH(i, 2) at[i] = lane_index(indices, lane, i, false);
    }
}

INLINE void gather(const codebook *grid, int count, const void *indices, words out[2]) {
    __m128 halves[2][2];
    EACH(lane, LANES) {
        size_t at[2];
        split_indices(indices, lane, count <= 256, at);
        EACH(i, 2) insert_entry(halves[i], lane, grid->values, at[i]);
    }
    EACH(i, 2) out[i] = (words)_mm256_set_m128(halves[i][1], halves[i][0]);
}

INLINE void gather_pairs(const codebook *grid, int count, const void *indices, words out[4]) {
    __m128 quarters[2][4];
    EACH(lane, LANES) EACH(i, 2) {
        const void *entry = grid->values + 8 * lane_index(indices, lane, i, false);
        __m128 *quarter = &quarters[i][lane / 2];
        *quarter = lane % 2 ? _mm_loadh_pi(*quarter, entry) : (__m128)_mm_loadl_epi64(entry);
    }
    EACH(i, 2) {
        __m256 a = _mm256_set_m128(quarters[i][2], quarters[i][0]);
        __m256 b = _mm256_set_m128(quarters[i][3], quarters[i][1]);
        out[2 * i] = (words)_mm256_shuffle_ps(a, b, 0x88);
        out[2 * i + 1] = (words)_mm256_shuffle_ps(a, b, 0xdd);
    }
}

INLINE words negate_flagged(words lanes, words flags, uint32_t bits) {
    return (words)_mm256_sign_epi8((__m256i)lanes, (__m256i)add_to_bytes(flags & bits, 127));
}

INLINE floats load_halves(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }

INLINE floats low_halves(words lanes) {
    __m256i low = (__m256i)(lanes & 0xffff);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE void load_transposed(const uint8_t *first_row, size_t stride, words out[4]) {
    __m256i rows[4];
    EACH(i, 4) {
        __m128i low = _mm_loadu_si128((const void *)(first_row + i * stride));
        __m128i high = _mm_loadu_si128((const void *)(first_row + (i + 4) * stride));
        rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
    }
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]);
    __m256i b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]);
    __m256i d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (words)_mm256_unpacklo_epi64(a, b);
    out[1] = (words)_mm256_unpackhi_epi64(a, b);
    out[2] = (words)_mm256_unpacklo_epi64(c, d);
    out[3] = (words)_mm256_unpackhi_epi64(c, d);
}

#include "fitted.h"
#include "kernels.h"

END_TARGET
#endif
