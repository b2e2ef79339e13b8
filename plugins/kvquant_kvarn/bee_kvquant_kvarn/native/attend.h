// Attention's two products, which are one: a vector along the tile's rows, times the tile.
//
//     out[c] = other[c] * (sum of x[r] * scale[r] * code[r, c] + sum of x[r] * zero[r])
//
// Error  x * scale is rounded to 8 bits, and meets the codes less their midpoint, whose own share
//        is exact. That is far below the error of 5-bit codes. For wider ones, a second pass takes
//        what the first rounding left.
// Rows   Vectors take turns on a strip, through the same instructions, so none depends on another.
#pragma once

#include "layout.h"

enum { SUMS = STRIP / LANES, MOST_PASSES = 2, TOGETHER = 16, CACHE_LINE = 64 };

typedef struct {
    uint32_t quads[MOST_PASSES][LARGEST_HEAD / 4];
    float steps[MOST_PASSES];
    float offset;
} factors;

INLINE int pass_count(const tile *t) { return t->bits > 5 ? 2 : 1; }
INLINE float midpoint(const tile *t) { return ((1 << t->bits) - 1) / 2.0f; }

// Rounds `values`, and leaves what was lost in their place.
INLINE void round_factors(const tile *t, float *values, int pass, bool weights, factors *out) {
    const float peak = t->bits == 8 ? 31 : 127;  // As dot8 allows.
    const float largest = largest_magnitude(values, t->rows);
    const float step = largest / peak, inverse = largest > 1e-30f ? peak / largest : 0;
    floats total = {0}, exact = {0};
    for (int k = 0; k < t->rows / 4; k += LANES) {
        words quads = {0};
        UNROLLED for (int byte = 0; byte < 4; byte++) {
            float *at = values + byte * t->rows / 4 + k;
            const ints rounded = nearest(AT(floats, at) * inverse);
            quads |= ((words)rounded & 0xFF) << 8 * byte;
            total += as_floats(rounded), exact += AT(floats, at);
            AT(floats, at) -= as_floats(rounded) * step;
        }
        AT(words, out->quads[pass] + k) = quads;
    }
    const float sum = sum_of_lanes(total);
    // Weights keep their total, so that what all of a page's values share comes out right.
    const bool fitted = weights && pass_count(t) == 1 && sum > 0;
    out->steps[pass] = fitted ? sum_of_lanes(exact) / sum : step;
    out->offset -= (SIGNED_CODES ? -0.5f : midpoint(t)) * sum * out->steps[pass];
}

INLINE void fold_scales(const tile *t, const float *x, bool weights, factors *out) {
    float scaled[LARGEST_HEAD];
    floats offset = {0};
    for (int r = 0; r < t->rows; r += LANES) {
        const floats scale = load_halves(t->scale + r), given = AT(floats, x + r);
        AT(floats, scaled + r) = given * scale;
        offset += given * (scale * midpoint(t) + load_halves(t->zero + r));
    }
    out->offset = sum_of_lanes(offset);
    for (int pass = 0; pass < pass_count(t); pass++) round_factors(t, scaled, pass, weights, out);
}

// Meanwhile the same bytes of the next page come into the second-level cache.
INLINE void unpack_strip(const tile *t, int bits, int column, ptrdiff_t ahead, uint32_t *out) {
    for (int first = 0; first < t->rows / 4; first += GROUP_QUADS) {
        const uint32_t *group = group_at(t, first, column);
        UNROLLED for (int line = 0; line < bits * STRIP * 4; line += CACHE_LINE) {
            __builtin_prefetch((const char *)group + ahead + line, 0, 2);
        }
        for (int c = 0; c < STRIP; c += LANES) {
            UNROLLED for (int i = 0; i < GROUP_QUADS; i++) {
                bytes quad = (bytes)unpack_quad(group + c, i, bits);
                if (SIGNED_CODES) quad -= (uint8_t)(1 << (bits - 1));
                AT(bytes, out + (first + i) * STRIP + c) = quad;
            }
        }
    }
}

// With the bits as a constant, so that the planes are unrolled.
static void open_strip(const tile *t, int column, ptrdiff_t ahead, uint32_t *out) {
    UNROLLED for (int bits = 2; bits <= 8; bits++) {
        if (bits == t->bits && bits != 7) unpack_strip(t, bits, column, ahead, out);
    }
}

INLINE void multiply_strip(const tile *t, const uint32_t *strip, const factors *f, int pass,
                           floats totals[SUMS]) {
    ints sums[SUMS] = {0};
    _Pragma("GCC unroll 1") for (int k = 0; k < t->rows / 4; k += 2) {
        const words first = (words){0} + f->quads[pass][k];
        const words second = (words){0} + f->quads[pass][k + 1];
        UNROLLED for (int i = 0; i < SUMS; i++) {
            const uint32_t *codes = strip + k * STRIP + i * LANES;
            sums[i] = dot8(sums[i], AT(words, codes), first, AT(words, codes + STRIP), second);
        }
    }
    UNROLLED for (int i = 0; i < SUMS; i++) totals[i] += as_floats(sums[i]) * f->steps[pass];
}

// At most TOGETHER vectors. The products of `weights` are added to `out`; those of queries are
// written there.
static void multiply_some(const tile *t, ptrdiff_t ahead, const float *x, int count, bool weights,
                          float *out) {
    factors folded[TOGETHER];
    uint32_t strip[LARGEST_HEAD / 4 * STRIP] __attribute__((aligned(64)));
    for (int n = 0; n < count; n++) fold_scales(t, x + n * t->rows, weights, folded + n);
    for (int column = 0; column < t->columns; column += STRIP) {
        open_strip(t, column, ahead, strip);
        for (int n = 0; n < count; n++) {
            floats totals[SUMS];
            UNROLLED for (int i = 0; i < SUMS; i++) totals[i] = (floats){0} + folded[n].offset;
            for (int pass = 0; pass < pass_count(t); pass++) {
                multiply_strip(t, strip, folded + n, pass, totals);
            }
            UNROLLED for (int i = 0; i < SUMS; i++) {
                float *at = out + n * t->columns + column + i * LANES;
                const floats product = totals[i] * load_halves(t->other + column + i * LANES);
                AT(floats, at) = weights ? AT(floats, at) + product : product;
            }
        }
    }
}

static void multiply(tile t, const uint8_t *next_page, const float *x, int count, bool weights,
                     float *out) {
    const ptrdiff_t ahead = (intptr_t)next_page - (intptr_t)t.codes;
    for (const uint16_t *at = t.scale; at < t.other + t.columns; at += CACHE_LINE / 2) {
        __builtin_prefetch((const char *)at + ahead, 0, 2);
    }
    for (int n = 0; n < count; n += TOGETHER) {
        const int some = count - n < TOGETHER ? count - n : TOGETHER;
        multiply_some(&t, ahead, x + n * t.rows, some, weights, out + n * t.columns);
    }
}

static void score(const void *context, int head_dim, const uint8_t *page, const uint8_t *next_page,
                  const void *queries, int count, float *scores) {
    multiply(tile_at(page, context, head_dim, TOKENS), next_page, queries, count, false, scores);
}

static void accumulate(const void *context, int head_dim, const uint8_t *page,
                       const uint8_t *next_page, const float *weights, int count, float *sums) {
    multiply(tile_at(page, context, TOKENS, head_dim), next_page, weights, count, true, sums);
}
