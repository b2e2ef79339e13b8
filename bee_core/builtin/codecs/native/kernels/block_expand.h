// Turn a strip's codes into floats, a chunk at a time. block_layout.h describes them.
#pragma once

#include "block_layout.h"

enum { SUMS = CHUNK / LANES };  // Vectors in a chunk: as sums, enough to hide their latency.

// Where chunks come from: one kind of packed codes, or the tile into which those were expanded.
typedef enum { BYTES, FIVE_BITS, NIBBLES, UNEVEN_NIBBLES, FROM_TILE } chunk_source;

// value = mean[channel] + scales[token] * code + offsets[token]
typedef struct {
    _Alignas(64) float tile[TILE];
    float scales[TOKENS], offsets[TOKENS], mean[BLOCK];
    chunk_source source;
    const int8_t *levels;
    const int32_t *words, *ahead;  // The codes, and the same ones in the next page.
} open_strip;

// Call a function with a strip's source as a constant, so that each source gets a loop of its own.
#define WITH_SOURCE(function, strip, ...)                                           \
    switch ((strip)->source) {                                                      \
        case BYTES: function(BYTES, strip, __VA_ARGS__); break;                     \
        case FIVE_BITS: function(FIVE_BITS, strip, __VA_ARGS__); break;             \
        case NIBBLES: function(NIBBLES, strip, __VA_ARGS__); break;                 \
        case UNEVEN_NIBBLES: function(UNEVEN_NIBBLES, strip, __VA_ARGS__); break;   \
        case FROM_TILE: function(FROM_TILE, strip, __VA_ARGS__); break;             \
    }

// Only as far as the second-level cache: the first has too few line buffers to keep up.
INLINE void prefetch(const void *line) { __builtin_prefetch(line, 0, 2); }

// The codes of one half of a chunk, one in each byte, from its word `word` on.
INLINE ints half_chunk(chunk_source source, const open_strip *strip, int chunk, int half,
                       int word) {
    if (source == BYTES) return AT(ints, strip->words + (2 * chunk + half) * GROUP + word);
    ints codes = AT(ints, strip->words + chunk * GROUP + word) >> 4 * half & 0x0F0F0F0F;
    if (source == UNEVEN_NIBBLES) return (ints)((bytes)shuffle_bytes(strip->levels, codes) ^ 0x80);
    if (source == FIVE_BITS) {
        ints fifths = AT(ints, strip->words + TILE / 8 + chunk / 4 * GROUP + word);
        codes |= (fifths >> (4 * half + chunk % 4) & 0x01010101) << 4;
    }
    return codes;
}

// Vector `i` of a chunk. Once a caller's loop is unrolled, its vectors share their loads.
INLINE floats chunk_vector(chunk_source source, const open_strip *strip, int chunk, int i) {
    int at = i * LANES;
    if (source == FROM_TILE) return AT(floats, strip->tile + chunk * CHUNK + at);
    int words_per_chunk = source == BYTES ? 16 : source == FIVE_BITS ? 10 : 8;
    if (i == 0) prefetch(strip->ahead + chunk * words_per_chunk);
    ints packed = half_chunk(source, strip, chunk, at / (4 * GROUP), at % GROUP);
    return __builtin_convertvector(packed >> 8 * (at / GROUP % 4) & 0xFF, floats);
}

INLINE void fill_tile(chunk_source source, const open_strip *strip, float *tile) {
    for (int chunk = 0; chunk < TILE / CHUNK; chunk++) {
        floats codes[SUMS];
        UNROLLED for (int i = 0; i < SUMS; i++) codes[i] = chunk_vector(source, strip, chunk, i);
        memcpy(tile + chunk * CHUNK, codes, sizeof codes);
    }
}

// For a strip that is read more than once: its 16 KiB of floats stay in the first-level cache.
static void expand_to_tile(open_strip *strip) {
    WITH_SOURCE(fill_tile, strip, strip->tile);
    strip->source = FROM_TILE;
}

static void open_channels(const block_type *type, int head_dim, const uint8_t *page,
                          const uint8_t *next_page, int channel, open_strip *strip) {
    int start = strip_offset(type, head_dim, channel), codes = start + codes_offset(type);
    const uint16_t *mean = (const uint16_t *)page + channel;
    const uint16_t *scales = (const uint16_t *)(page + start);
    prefetch(next_page + 2 * channel);
    for (int at = start; at < codes; at += 64) prefetch(next_page + at);
    for (int i = 0; i < BLOCK; i += LANES) AT(floats, strip->mean + i) = load_halves(mean + i);
    float lowest = type->is_uneven ? -128 : type->levels[0];  // Codes count from it.
    for (int token = 0; token < TOKENS; token += LANES) {
        floats scale = load_halves(scales + token), offset = scale * lowest;
        if (type->has_minimum) offset = load_halves(scales + TOKENS + token);
        AT(floats, strip->scales + token) = scale;
        AT(floats, strip->offsets + token) = offset;
    }
    chunk_source nibbles = type->is_uneven ? UNEVEN_NIBBLES : NIBBLES;
    strip->source = type->bits == 8 ? BYTES : type->bits == 5 ? FIVE_BITS : nibbles;
    strip->levels = type->levels;
    strip->words = (const int32_t *)(page + codes);
    strip->ahead = (const int32_t *)(next_page + codes);
}
