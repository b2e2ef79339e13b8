// Attention's two products, in integers, on tiles of levels.
//
// Error   Queries, and a page's weights times its scales, are rounded to 7 bits. That adds about
//         2% to the squared error of turbo4, and less to the others'. The page's mean meets the
//         unrounded query and weights.
// Rows    Queries take turns on a tile, each through the same instructions, so none can depend on
//         another. The multiplier is busy all the time even so: sharing loads would gain nothing.
#pragma once

#include "expand.h"

// Vectors of sums held in registers. A row of a value tile must hold at least as many.
#define SUMS (LANES == 16 ? 4 : LANES == 8 ? 8 : 16)

// Below this, a largest factor's reciprocal could overflow.
#define TINY 1e-30f

INLINE lookahead whole_page(const turbo_codebook *book, int head_dim, const uint8_t *page) {
    return (lookahead){page, page + run_offset(book, head_dim, head_dim)};
}

// Multiply SUMS vectors of a tile's columns by one quad for each row.
INLINE void multiply_tile(cache_side side, const uint32_t *columns, const uint32_t *factors,
                          lookahead *ahead, ints sums[SUMS]) {
    const int width = side == KEYS ? TOKENS : RUN;
    _Pragma("GCC unroll 1") for (int row = 0; row < TILE_QUADS / width; row += 2) {
        keep_pace(ahead, 0, 2 * SUMS * LANES);
        words upper = all_words(factors[row]), lower = all_words(factors[row + 1]);
        UNROLLED for (int i = 0; i < SUMS; i++) {
            const uint32_t *quads = columns + row * width + i * LANES;
            words above = AT(words, quads), below = AT(words, quads + width);
            sums[i] = side == KEYS ? dot8(sums[i], above, upper, below, lower)
                                   : dot8(sums[i], upper, above, lower, below);
        }
    }
}

static void prepare(const void *book, int head_dim, const float *query, void *prepared) {
    (void)book;
    for (turbo_query *run = prepared; head_dim > 0; head_dim -= RUN, query += RUN, run++) {
        memcpy(run->exact, query, sizeof run->exact);
        floats most = all_floats(TINY);
        for (int i = 0; i < RUN; i += LANES) most = larger(most, absolute(AT(floats, query + i)));
        run->step = largest_lane(most) / 63;
        floats steps = all_floats(1 / run->step), sums = {0};
        for (int row = 0; row < RUN / 4; row += LANES) {
            words quads = {0};
            UNROLLED for (int byte = 0; byte < 4; byte++) {
                ints rounded = truncated(AT(floats, query + row + 16 * byte) * steps + 64.5f) - 64;
                quads |= ((words)rounded & 0xFF) << 8 * byte;
                sums += to_floats(rounded);
            }
            AT(words, run->quads + row) = quads;
        }
        run->sum = (int32_t)sum_of_lanes(sums);
    }
}

INLINE void score_run(const open_run *run, const turbo_query *query, int is_first, lookahead *ahead,
                      float *scores) {
    floats products = {0};
    UNROLLED for (int i = 0; i < RUN; i += LANES) {
        products = multiply_add(AT(floats, query->exact + i), AT(floats, run->mean + i), products);
    }
    float of_mean = sum_of_lanes(products);

    for (int first = 0; first < TOKENS; first += SUMS * LANES) {
        ints sums[SUMS];
        UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = (ints)all_words(-KEY_LIFT * query->sum);
        multiply_tile(KEYS, run->quads + first, query->quads, ahead, sums);
        UNROLLED for (int i = 0; i < SUMS; i++) {
            int token = first + i * LANES;
            floats steps = AT(floats, run->scales + token) * query->step;
            floats part = multiply_add(to_floats(sums[i]), steps, all_floats(of_mean));
            AT(floats, scores + token) = is_first ? part : part + AT(floats, scores + token);
        }
    }
}

static void score(const void *book, int head_dim, const uint8_t *page, const uint8_t *next_page,
                  const void *prepared, int count, float *scores) {
    lookahead ahead = whole_page(book, head_dim, next_page);
    const turbo_query *queries = prepared;
    for (int channel = 0; channel < head_dim; channel += RUN) {
        open_run run;
        open_channels(book, KEYS, head_dim, page, channel, &ahead, &run);
        for (int i = 0; i < count; i++) {
            const turbo_query *query = queries + (i * head_dim + channel) / RUN;
            score_run(&run, query, channel == 0, &ahead, scores + i * TOKENS);
        }
    }
}

// One query's weights times a block's scales.
typedef struct {
    uint32_t quads[TOKENS / 4];  // Bytes from 0 to 127, in the order of a value tile.
    float step;
    float total;  // Of the weights alone.
} rounded_weights;

INLINE void round_weights(const float *weights, const float *scales, rounded_weights *rounded) {
    floats most = all_floats(TINY), total = {0};
    UNROLLED for (int token = 0; token < TOKENS; token += 2 * LANES) {
        floats low = AT(floats, weights + token), high = AT(floats, weights + token + LANES);
        total += low + high;
        low *= AT(floats, scales + token), high *= AT(floats, scales + token + LANES);
        most = larger(most, larger(low, high));
    }
    float largest = largest_lane(most);
    rounded->total = sum_of_lanes(total);
    rounded->step = largest * (1.0f / 127);
    floats steps = all_floats(127 / largest);
    UNROLLED for (int row = 0; row < TOKENS / 4; row += LANES) {
        words quads = {0};
        UNROLLED for (int byte = 0; byte < 4; byte++) {
            int token = row + 32 * byte;
            floats scaled = AT(floats, weights + token) * AT(floats, scales + token);
            quads |= (words)truncated(multiply_add(scaled, steps, all_floats(0.5f))) << 8 * byte;
        }
        AT(words, rounded->quads + row) = quads;
    }
}

static void accumulate(const void *context, int head_dim, const uint8_t *page,
                       const uint8_t *next_page, const float *weights, int count, float *outputs) {
    const turbo_codebook *book = context;
    lookahead ahead = whole_page(book, head_dim, next_page);
    rounded_weights rounded[count];
    for (int channel = 0; channel < head_dim; channel += RUN) {
        open_run run;
        open_channels(book, VALUES, head_dim, page, channel, &ahead, &run);
        if ((channel & (book->block - 1)) == 0) {
            for (int i = 0; i < count; i++) {
                round_weights(weights + i * TOKENS, run.scales, rounded + i);
            }
        }
        for (int i = 0; i < count; i++) {
            ints sums[SUMS] = {0};
            multiply_tile(VALUES, run.quads, rounded[i].quads, &ahead, sums);
            floats step = all_floats(rounded[i].step), total = all_floats(rounded[i].total);
            UNROLLED for (int part = 0; part < SUMS; part++) {
                float *output = outputs + i * head_dim + channel + part * LANES;
                floats mean = AT(floats, run.mean + part * LANES);
                floats with_mean = multiply_add(mean, total, AT(floats, output));
                AT(floats, output) = multiply_add(to_floats(sums[part]), step, with_mean);
            }
        }
    }
}
