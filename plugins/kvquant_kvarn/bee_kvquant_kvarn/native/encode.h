// Balancing a tile and rounding it, as format.py does, but with the scales themselves in place of
// their logarithms. And the way back to floats.
#pragma once

#include <math.h>

#include "layout.h"

enum { ROUNDS = 16, OUTLIER = 8, MOST_EXCESS = 1 << 14 };

typedef struct {
    float rows[LARGEST_HEAD], columns[LARGEST_HEAD];
} by_axis;

INLINE float within(float value, float low, float high) {
    return value > high ? high : value > low ? value : low;
}

INLINE float deviation(float sum, float squares, int count) {
    return sqrtf(within((squares - sum * sum / count) / (count - 1), 1e-6f, 1e6f));
}

// Of every row and every column of the tile, once it is divided by the scales.
static void measure(const tile *t, const float *x, const by_axis *scales, by_axis *deviations) {
    float inverses[LARGEST_HEAD], sums[LARGEST_HEAD] = {0}, squares[LARGEST_HEAD] = {0};
    for (int c = 0; c < t->columns; c++) inverses[c] = 1 / scales->columns[c];
    for (int r = 0; r < t->rows; r++, x += t->columns) {
        const float inverse = 1 / scales->rows[r];
        floats sum = {0}, square = {0};
        for (int c = 0; c < t->columns; c += LANES) {
            const floats y = AT(floats, x + c) * AT(floats, inverses + c) * inverse;
            sum += y, AT(floats, sums + c) += y;
            square += y * y, AT(floats, squares + c) += y * y;
        }
        deviations->rows[r] = deviation(sum_of_lanes(sum), sum_of_lanes(square), t->columns);
    }
    for (int c = 0; c < t->columns; c++) {
        deviations->columns[c] = deviation(sums[c], squares[c], t->rows);
    }
}

static float spread(const float *values, int count) {
    float low = values[0], high = values[0];
    for (int i = 1; i < count; i++) {
        low = values[i] < low ? values[i] : low;
        high = values[i] > high ? values[i] : high;
    }
    return high / low;
}

static void absorb(float *scales, const float *deviations, int count) {
    for (int i = 0; i < count; i++) {
        scales[i] = within(scales[i] * deviations[i], expf(-0.3f), expf(10));
    }
}

static void balance(const tile *t, const float *x, by_axis *best) {
    by_axis scales, deviations;
    for (int i = 0; i < LARGEST_HEAD; i++) scales.rows[i] = scales.columns[i] = 1;
    float least = INFINITY;
    for (int round = 0;; round++) {
        measure(t, x, &scales, &deviations);
        const float now = spread(deviations.rows, t->rows) + spread(deviations.columns, t->columns);
        if (now <= least) least = now, *best = scales;
        if (round == ROUNDS) return;
        absorb(scales.columns, deviations.columns, t->columns);
        measure(t, x, &scales, &deviations);
        absorb(scales.rows, deviations.rows, t->rows);
    }
}

// To the nearest float16, and to the largest where it would overflow.
static uint16_t half_of(float value) {
    const float size = fminf(fabsf(value), 65504);
    int exponent;
    frexpf(fmaxf(size, 0x1p-14f), &exponent);
    const int units = (int)rintf(ldexpf(size, 11 - exponent));  // 1024 and up, unless subnormal.
    return (value < 0) << 15 | (((exponent + 13) << 10) + units);
}

// Turns a row into its codes, as floats.
static void round_row(const tile *t, int r, const by_axis *scales, float excess, float *x) {
    floats highs = (floats){0} - INFINITY, negated_lows = highs;
    for (int c = 0; c < t->columns; c += LANES) {
        const floats y = AT(floats, x + c) /= AT(floats, scales->columns + c);
        highs = larger(highs, y), negated_lows = larger(negated_lows, -y);
    }
    float high = -INFINITY, low = INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        high = highs[lane] > high ? highs[lane] : high;
        low = -negated_lows[lane] < low ? -negated_lows[lane] : low;
    }
    // The row's own scale would only be divided out here and multiplied in again.
    const float step = fmaxf((high - low) / ((1 << t->bits) - 1), 1e-10f);
    for (int c = 0; c < t->columns; c++) x[c] = (x[c] - low) / step;
    t->scale[r] = half_of(step * excess), t->zero[r] = half_of(low * excess);
}

// Each token of `x` has been divided by its `excess`.
static void encode(tile t, float *x, const float *excess, bool keys) {
    by_axis scales;
    balance(&t, x, &scales);
    for (int r = 0; r < t.rows; r++) {
        round_row(&t, r, &scales, keys ? 1 : excess[r], x + r * t.columns);
    }
    for (int c = 0; c < t.columns; c++) {
        t.other[c] = half_of(scales.columns[c] * (keys ? excess[c] : 1));
    }
    memset(t.codes, 0, t.rows * t.columns * t.bits / 8);
    for (int k = 0; k < t.rows / 4; k++) {
        for (int c = 0; c < t.columns; c += LANES) {
            words quad = {0};
            UNROLLED for (int byte = 0; byte < 4; byte++) {
                const float *row = x + (byte * t.rows / 4 + k) * t.columns;
                quad |= (words)nearest(AT(floats, row + c)) << 8 * byte;
            }
            pack_quad(group_at(&t, k, c), k % GROUP_QUADS, t.bits, quad);
        }
    }
}

// A token that is skipped takes a later one's place, so that it sways nothing.
INLINE void read_token(const uint16_t *halves, int head_dim, int token, int skip, float *out) {
    halves += (token < skip ? token + skip : token) * head_dim;
    for (int i = 0; i < head_dim; i += LANES) AT(floats, out + i) = load_halves(halves + i);
}

static void find_excess(const uint16_t *halves, int head_dim, int skip, float *excess) {
    float peaks[TOKENS], token[head_dim], usual = 0;
    for (int i = 0; i < TOKENS; i++) {
        read_token(halves, head_dim, i, skip, token);
        peaks[i] = largest_magnitude(token, head_dim);
    }
    for (int i = 0; i < TOKENS; i++) {
        int smaller = 0;
        for (int j = 0; j < TOKENS; j++) smaller += peaks[j] < peaks[i];
        if (smaller <= TOKENS / 2 && peaks[i] > usual) usual = peaks[i];
    }
    for (int i = 0; i < TOKENS; i++) {
        const bool huge = usual && peaks[i] > OUTLIER * usual;
        excess[i] = huge ? fminf(peaks[i] / usual, MOST_EXCESS) : 1;
    }
}

static void encode_keys(const void *context, int head_dim, const uint16_t *halves, int skip,
                        uint8_t *page) {
    float x[head_dim * TOKENS], key[head_dim], excess[TOKENS];
    find_excess(halves, head_dim, skip, excess);
    for (int token = 0; token < TOKENS; token++) {
        read_token(halves, head_dim, token, skip, key);
        for (int i = 0; i < head_dim; i++) x[i * TOKENS + token] = key[i] / excess[token];
    }
    encode(tile_at(page, context, head_dim, TOKENS), x, excess, true);
}

static void encode_values(const void *context, int head_dim, const uint16_t *halves, int skip,
                          uint8_t *page) {
    float x[TOKENS * head_dim], excess[TOKENS];
    find_excess(halves, head_dim, skip, excess);
    for (int token = 0; token < TOKENS; token++) {
        float *value = x + token * head_dim;
        read_token(halves, head_dim, token, skip, value);
        for (int i = 0; i < head_dim; i++) value[i] /= excess[token];
    }
    encode(tile_at(page, context, TOKENS, head_dim), x, excess, false);
}

// Attention never takes this way, so it is plain.
static void decode(tile t, int row_stride, int column_stride, float *out) {
    for (int r = 0; r < t.rows; r++) {
        const int k = r % (t.rows / 4), byte = r / (t.rows / 4), first = r - r % LANES;
        const float scale = load_halves(t.scale + first)[r % LANES];
        const float zero = load_halves(t.zero + first)[r % LANES];
        for (int c = 0; c < t.columns; c += LANES) {
            const words quad = unpack_quad(group_at(&t, k, c), k % GROUP_QUADS, t.bits);
            const floats codes = as_floats((ints)(quad >> 8 * byte & 0xFF));
            const floats values = (codes * scale + zero) * load_halves(t.other + c);
            for (int i = 0; i < LANES; i++) out[r * row_stride + (c + i) * column_stride] = values[i];
        }
    }
}

static void decode_keys(const void *context, int head_dim, const uint8_t *page, float *values) {
    decode(tile_at(page, context, head_dim, TOKENS), 1, head_dim, values);
}

static void decode_values(const void *context, int head_dim, const uint8_t *page, float *values) {
    decode(tile_at(page, context, TOKENS, head_dim), head_dim, 1, values);
}
