// Attention on a block type's page: each strip becomes a tile of floats, 16 KiB that stay in the
// first-level cache while the queries take turns. Each goes through the same instructions, so
// none can depend on another. Nothing is rounded, so q8_0 keeps all its precision.
#pragma once

#include "block_layout.h"

// value = mean[channel] + scales[token] * tile[...] + offsets[token]
typedef struct {
    _Alignas(64) float tile[TILE];
    float scales[TOKENS], offsets[TOKENS], mean[BLOCK];
} open_strip;

// Spread the four bytes of each lane, `apart` floats from each other.
INLINE void spread_bytes(ints packed, float *tile, int apart) {
    UNROLLED for (int byte = 0; byte < 4; byte++) {
        ints codes = packed >> 8 * byte & 0xFF;
        AT(floats, tile + byte * apart) = __builtin_convertvector(codes, floats);
    }
}

// The same strip of the next page, `ahead`, is fetched as this one is read.
INLINE void expand_nibbles(const block_type *type, int bits, int is_uneven, const int32_t *words,
                           const int32_t *ahead, float *tile) {
    for (int word = 0; word < TILE / 8; word += LANES) {
        __builtin_prefetch(ahead + word * bits / 4);
        UNROLLED for (int half = 0; half < 2; half++) {
            ints codes = AT(ints, words + word) >> 4 * half & 0x0F0F0F0F;
            if (bits == 5) {
                ints fifths = AT(ints, words + TILE / 8 + word % FIFTH_WORDS);
                codes |= (fifths >> (4 * half + word / FIFTH_WORDS) & 0x01010101) << 4;
            }
            if (is_uneven) codes = (ints)((bytes)shuffle_bytes(type->levels, codes) ^ 0x80);
            spread_bytes(codes, tile + word + half * TILE / 8, TILE / 4);
        }
    }
}

static void open_channels(const block_type *type, int head_dim, const uint8_t *page,
                          const uint8_t *next_page, int channel, open_strip *strip) {
    int start = strip_offset(type, head_dim, channel), codes = start + codes_offset(type);
    const uint16_t *mean = (const uint16_t *)page + channel;
    const uint16_t *scales = (const uint16_t *)(page + start);
    __builtin_prefetch(next_page + 2 * channel);
    for (int at = start; at < codes; at += 64) __builtin_prefetch(next_page + at);
    for (int i = 0; i < BLOCK; i += LANES) AT(floats, strip->mean + i) = load_halves(mean + i);
    float lowest = type->is_uneven ? -128 : type->levels[0];  // The tile counts from it.
    for (int token = 0; token < TOKENS; token += LANES) {
        floats scale = load_halves(scales + token), offset = scale * lowest;
        if (type->has_minimum) offset = load_halves(scales + TOKENS + token);
        AT(floats, strip->scales + token) = scale;
        AT(floats, strip->offsets + token) = offset;
    }

    const int32_t *words = (const int32_t *)(page + codes);
    const int32_t *ahead = (const int32_t *)(next_page + codes);
    if (type->bits == 8) {
        for (int word = 0; word < TILE / 4; word += LANES) {
            __builtin_prefetch(ahead + word);
            spread_bytes(AT(ints, words + word), strip->tile + word, TILE / 4);
        }
    } else if (type->bits == 5) {
        expand_nibbles(type, 5, 0, words, ahead, strip->tile);
    } else if (type->is_uneven) {
        expand_nibbles(type, 4, 1, words, ahead, strip->tile);
    } else {
        expand_nibbles(type, 4, 0, words, ahead, strip->tile);
    }
}

enum { SUMS = 64 / LANES };  // Vectors of sums in registers: enough to hide their latency.

static void score(const void *type, int head_dim, const uint8_t *page, const uint8_t *next_page,
                  const void *queries, int count, float *scores) {
    memset(scores, 0, sizeof(float) * count * TOKENS);
    for (int channel = 0; channel < head_dim; channel += BLOCK) {
        open_strip strip;
        open_channels(type, head_dim, page, next_page, channel, &strip);
        for (int row = 0; row < count; row++) {
            const float *query = (const float *)queries + row * head_dim + channel;
            floats plain = {0}, by_mean = {0};
            UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
                plain += AT(floats, query + i);
                by_mean = multiply_add(AT(floats, query + i), AT(floats, strip.mean + i), by_mean);
            }
            plain = splat(total(plain)), by_mean = splat(total(by_mean));
            for (int first = 0; first < TOKENS; first += SUMS * LANES) {
                floats sums[SUMS] = {0};
                for (int c = 0; c < BLOCK; c++) {
                    const float *codes = strip.tile + c * TOKENS + first;
                    floats factor = splat(query[c]);
                    UNROLLED for (int i = 0; i < SUMS; i++) {
                        sums[i] = multiply_add(AT(floats, codes + i * LANES), factor, sums[i]);
                    }
                }
                UNROLLED for (int i = 0; i < SUMS; i++) {
                    int token = first + i * LANES;
                    floats rest = multiply_add(AT(floats, strip.offsets + token), plain, by_mean);
                    floats part = multiply_add(AT(floats, strip.scales + token), sums[i], rest);
                    AT(floats, scores + row * TOKENS + token) += part;
                }
            }
        }
    }
}

static void accumulate(const void *type, int head_dim, const uint8_t *page,
                       const uint8_t *next_page, const float *all_weights, int count,
                       float *outputs) {
    for (int channel = 0; channel < head_dim; channel += BLOCK) {
        open_strip strip;
        open_channels(type, head_dim, page, next_page, channel, &strip);
        for (int row = 0; row < count; row++) {
            _Alignas(64) float factors[TOKENS];
            floats plain = {0}, by_offset = {0};
            for (int token = 0; token < TOKENS; token += LANES) {
                floats weights = AT(floats, all_weights + row * TOKENS + token);
                plain += weights;
                by_offset += weights * AT(floats, strip.offsets + token);
                AT(floats, factors + token) = weights * AT(floats, strip.scales + token);
            }
            floats sums[SUMS] = {0};  // The first half for even tokens, the second for odd ones.
            for (int token = 0; token < TOKENS; token += 2) {
                UNROLLED for (int i = 0; i < SUMS; i++) {
                    floats codes = AT(floats, strip.tile + token * BLOCK + i * LANES);
                    sums[i] = multiply_add(codes, splat(factors[token + 2 * i / SUMS]), sums[i]);
                }
            }
            plain = splat(total(plain)), by_offset = splat(total(by_offset));
            UNROLLED for (int i = 0; i < SUMS / 2; i++) {
                floats part = sums[i] + sums[i + SUMS / 2] + by_offset;
                part = multiply_add(AT(floats, strip.mean + i * LANES), plain, part);
                AT(floats, outputs + row * head_dim + channel + i * LANES) += part;
            }
        }
    }
}

INLINE void decode(const block_type *type, cache_side side, int head_dim, const uint8_t *page,
                   float *values) {
    for (int first = 0; first < head_dim; first += BLOCK) {
        open_strip strip;
        open_channels(type, head_dim, page, page, first, &strip);
        for (int token = 0; token < TOKENS; token++) {
            for (int c = 0; c < BLOCK; c++) {
                float scaled = strip.scales[token] * strip.tile[tile_index(side, token, c)];
                float centred = scaled + strip.offsets[token];
                values[token * head_dim + first + c] = strip.mean[c] + centred;
            }
        }
    }
}

static void decode_keys(const void *type, int head_dim, const uint8_t *page, float *values) {
    decode(type, KEYS, head_dim, page, values);
}

static void decode_values(const void *type, int head_dim, const uint8_t *page, float *values) {
    decode(type, VALUES, head_dim, page, values);
}
