// Expand one run of a page into a tile of levels: 8 KiB, which stay in the first-level cache
// while every query of the call reads them. layout.h describes both.
#pragma once

#include "layout.h"

// The part of the next page that is still to be asked for. Asking for all of it at once would
// stall on the few line buffers that a core has, so the loops ask for a line now and then, and
// only as far as the second-level cache.
typedef struct {
    const uint8_t *next, *end;
} lookahead;

INLINE void fetch_lines(lookahead *ahead, int lines) {
    if (ahead->next >= ahead->end) return;
    for (int line = 0; line < lines; line++) __builtin_prefetch(ahead->next + 64 * line, 0, 2);
    ahead->next += 64 * lines;
}

// One line for every 64 quads that a loop has handled, given the count before and its step.
INLINE void keep_pace(lookahead *ahead, int done, int step) {
    if (done % 64 == 0) fetch_lines(ahead, (step + 63) / 64);
}

// Key levels are raised by this much, to be the unsigned factor of a dot product.
enum { KEY_LIFT = 64 };

INLINE words level_table(const turbo_codebook *book, cache_side side) {
    bytes table;
    for (int i = 0; i < LANES / 4; i++) memcpy((uint8_t *)&table + 16 * i, book->levels, 16);
    return (words)(side == KEYS ? table + KEY_LIFT : table);
}

INLINE words parity(const uint32_t *path, int stride, int taps) {
    words odd = {0};
    UNROLLED for (int back = 0; back <= MEMORY; back++) {
        if (taps >> back & 1) odd ^= AT(words, path - back * stride);
    }
    return odd;
}

// Give a key plane's first rows their predecessors. Channel 16 b follows channel 16 b - 1, which
// lies one byte lower in the last row; channel 0 follows the start.
INLINE void unroll_key_path(const uint32_t *path, uint32_t *history) {
    const uint32_t *plane = path + START_WORDS;
    UNROLLED for (int row = 0; row < MEMORY; row++) {
        UNROLLED for (int lane = 0; lane < KEYS; lane += LANES) {
            words start = AT(words, path + row / 4 * KEYS + lane) >> 8 * (row % 4) & 0xFF;
            words earlier = AT(words, plane + (16 - MEMORY + row) * KEYS + lane);
            AT(words, history + row * KEYS + lane) = earlier << 8 | start;
            words own = AT(words, plane + row * KEYS + lane);
            AT(words, history + (MEMORY + row) * KEYS + lane) = own;
        }
    }
}

INLINE void expand_as(int bits, int has_trellis, cache_side side, words table, const uint32_t *run,
                      lookahead *ahead, uint32_t *tile) {
    const uint32_t *path = run + (bits - 1) * PLANE_WORDS;
    _Alignas(64) uint32_t history[2 * MEMORY * KEYS];
    if (has_trellis && side == KEYS) unroll_key_path(path, history);

    for (int word = 0; word < PLANE_WORDS; word += LANES) {
        keep_pace(ahead, 8 * word, 8 * LANES);
        // These become nibbles: part i holds the level indices of layers i and i + 4.
        words parts[4] = {0};
        UNROLLED for (int plane = 0; plane < bits - has_trellis; plane++) {
            parts[2 * has_trellis + plane] = AT(words, run + plane * PLANE_WORDS + word);
        }
        if (has_trellis) {
            const uint32_t *newest = path + path_word(side, word);
            if (side == KEYS && word < MEMORY * KEYS) newest = history + MEMORY * KEYS + word;
            parts[0] = parity(newest, side == KEYS ? KEYS : 1, LOW_TAPS);
            parts[1] = parity(newest, side == KEYS ? KEYS : 1, HIGH_TAPS);
            trade_fields(&parts[0], &parts[1], 1);
        }
        int index_bits = bits + has_trellis;
        if (index_bits == 3) trade_fields(&parts[2], &parts[3], 1);
        if (bits < 4) {
            trade_fields(&parts[0], &parts[2], 2);
            trade_fields(&parts[1], &parts[3], 2);
        }
        uint32_t *layers = tile + first_layer(side, word);
        UNROLLED for (int i = 0; i < 4; i++) {
            AT(words, layers + i * side) = look_up(table, parts[i] & 0x0F0F0F0F);
            AT(words, layers + (i + 4) * side) = look_up(table, parts[i] >> 4 & 0x0F0F0F0F);
        }
    }
}

// Each type gets a loop of its own.
INLINE void expand(const turbo_codebook *book, cache_side side, const uint8_t *bytes_of_run,
                   lookahead *ahead, uint32_t *tile) {
    const uint32_t *run = (const uint32_t *)bytes_of_run;
    words table = level_table(book, side);
    if (book->has_trellis) {
        if (book->bits == 2) expand_as(2, 1, side, table, run, ahead, tile);
        if (book->bits == 3) expand_as(3, 1, side, table, run, ahead, tile);
    } else {
        if (book->bits == 2) expand_as(2, 0, side, table, run, ahead, tile);
        if (book->bits == 3) expand_as(3, 0, side, table, run, ahead, tile);
        if (book->bits == 4) expand_as(4, 0, side, table, run, ahead, tile);
    }
}

INLINE void widen(const void *halves, int count, float *values) {
    for (int i = 0; i < count; i += LANES) {
        AT(floats, values + i) = load_halves((const uint16_t *)halves + i);
    }
}

// One run, ready to be multiplied.
typedef struct {
    _Alignas(64) uint32_t quads[TILE_QUADS];
    float mean[RUN];
    float scales[TOKENS];
} open_run;

INLINE void open_channels(const turbo_codebook *book, cache_side side, int head_dim,
                          const uint8_t *page, int channel, lookahead *ahead, open_run *run) {
    fetch_lines(ahead, 8);  // The header's share.
    widen(page + 2 * channel, RUN, run->mean);
    widen(page + scales_offset(book, head_dim, channel), TOKENS, run->scales);
    expand(book, side, page + run_offset(book, head_dim, channel), ahead, run->quads);
}

INLINE void decode(const turbo_codebook *book, cache_side side, int head_dim, const uint8_t *page,
                   float *values) {
    for (int first = 0; first < head_dim; first += RUN) {
        open_run run;
        open_channels(book, side, head_dim, page, first, &(lookahead){page, page}, &run);
        const int8_t *levels = (const int8_t *)run.quads;
        for (int token = 0; token < TOKENS; token++) {
            for (int channel = 0; channel < RUN; channel++) {
                int level = levels[tile_byte(side, token, channel)] - (side == KEYS) * KEY_LIFT;
                float value = run.mean[channel] + run.scales[token] * (float)level;
                values[token * head_dim + first + channel] = value;
            }
        }
    }
}

static void decode_keys(const void *book, int head_dim, const uint8_t *page, float *values) {
    decode(book, KEYS, head_dim, page, values);
}

static void decode_values(const void *book, int head_dim, const uint8_t *page, float *values) {
    decode(book, VALUES, head_dim, page, values);
}
