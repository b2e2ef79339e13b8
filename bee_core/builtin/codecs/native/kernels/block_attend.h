// Attention on a block type's page, in floats: nothing is rounded, so q8_0 keeps its precision.
//
// One query multiplies the codes as they are unpacked. Several take turns on a tile of them. The
// factors and their order are the same either way, so a query never depends on the others.
#pragma once

#include "block_expand.h"

// For the CHUNK tokens from `first` on.
INLINE void multiply_keys(chunk_source source, const open_strip *strip, int first,
                          const float *query, floats sums[SUMS]) {
    for (int channel = 0; channel < BLOCK; channel++) {
        int chunk = tile_index(KEYS, first, channel) / CHUNK;
        floats factor = splat(query[channel]);
        UNROLLED for (int i = 0; i < SUMS; i++) {
            sums[i] = multiply_add(chunk_vector(source, strip, chunk, i), factor, sums[i]);
        }
    }
}

// The first half of `sums` is for even tokens, and the second for odd ones.
INLINE void multiply_values(chunk_source source, const open_strip *strip, const float *factors,
                            floats sums[SUMS]) {
    for (int chunk = 0; chunk < TILE / CHUNK; chunk++) {
        UNROLLED for (int i = 0; i < SUMS; i++) {
            floats factor = splat(factors[2 * chunk + 2 * i / SUMS]);
            sums[i] = multiply_add(chunk_vector(source, strip, chunk, i), factor, sums[i]);
        }
    }
}

static void score(const void *type, int head_dim, const uint8_t *page, const uint8_t *next_page,
                  const void *queries, int count, float *scores) {
    memset(scores, 0, sizeof(float) * count * TOKENS);
    for (int channel = 0; channel < head_dim; channel += BLOCK) {
        open_strip strip;
        open_channels(type, head_dim, page, next_page, channel, &strip);
        if (count > 1) expand_to_tile(&strip);
        for (int row = 0; row < count; row++) {
            const float *query = (const float *)queries + row * head_dim + channel;
            floats plain = {0}, by_mean = {0};
            UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
                plain += AT(floats, query + i);
                by_mean = multiply_add(AT(floats, query + i), AT(floats, strip.mean + i), by_mean);
            }
            plain = splat(total(plain)), by_mean = splat(total(by_mean));
            for (int first = 0; first < TOKENS; first += CHUNK) {
                floats sums[SUMS] = {0};
                WITH_SOURCE(multiply_keys, &strip, first, query, sums);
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
        if (count > 1) expand_to_tile(&strip);
        for (int row = 0; row < count; row++) {
            _Alignas(64) float factors[TOKENS];
            floats plain = {0}, by_offset = {0};
            for (int token = 0; token < TOKENS; token += LANES) {
                floats weights = AT(floats, all_weights + row * TOKENS + token);
                plain += weights;
                by_offset += weights * AT(floats, strip.offsets + token);
                AT(floats, factors + token) = weights * AT(floats, strip.scales + token);
            }
            floats sums[SUMS] = {0};
            WITH_SOURCE(multiply_values, &strip, factors, sums);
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
        expand_to_tile(&strip);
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
