// Encode a block type's page as blocks.py does, in the order of block_layout.h.
#pragma once

#include "block_layout.h"

enum { OUTLIER_ENERGY = 16 };

INLINE float as_stored(uint16_t half) {
    uint16_t halves[LANES] = {half};
    return load_halves(halves)[0];
}

// As page_parts.page_mean. `tokens` are those that count.
static void store_mean(int head_dim, const uint16_t *tokens, int count, uint16_t *mean) {
    float energies[TOKENS], limit = 0;
    for (int token = 0; token < count; token++) {
        floats energy = {0};
        for (int at = token * head_dim; at < (token + 1) * head_dim; at += LANES) {
            energy += load_halves(tokens + at) * load_halves(tokens + at);
        }
        energies[token] = total(energy);
    }
    for (int token = 0; token < count; token++) {
        int rank = 0;
        for (int other = 0; other < count; other++) rank += energies[other] < energies[token];
        if (2 * rank < count) limit = fmaxf(limit, OUTLIER_ENERGY * energies[token]);
    }
    for (int channel = 0; channel < head_dim; channel += LANES) {
        floats sums = {0};
        int kept = 0;
        for (int token = 0; token < count; token++) {
            if (energies[token] > limit) continue;
            sums += load_halves(tokens + token * head_dim + channel);
            kept++;
        }
        for (int i = 0; i < LANES; i++) mean[channel + i] = kept ? narrow(sums[i] / kept) : 0;
    }
}

// Choose one block's scale, its minimum if the type has one, and its codes.
INLINE void encode_block(const block_type *type, const float *block, uint16_t *scale,
                         uint16_t *minimum, int *codes) {
    float low = block[0], high = block[0], origin = 0;
    for (int i = 1; i < BLOCK; i++) {
        low = block[i] < low ? block[i] : low;
        high = block[i] > high ? block[i] : high;
    }
    int last = (1 << type->bits) - 1;
    if (type->has_minimum) {
        origin = as_stored(*minimum = narrow(low));
        *scale = narrow((high - origin) / last);
    } else {
        *scale = narrow((high > -low ? high : low) / type->levels[0]);
    }
    float step = as_stored(*scale), inverse = step == 0 ? 0 : 1 / step;
    if (type->is_uneven) {
        memset(codes, 0, sizeof(int) * BLOCK);
        for (int code = 1; code <= last; code++) {
            float midpoint = (type->levels[code - 1] + type->levels[code]) / 2.0f;
            for (int i = 0; i < BLOCK; i++) codes[i] += block[i] * inverse > midpoint;
        }
        return;
    }
    float rounding = 0.5f - type->levels[0];
    for (int i = 0; i < BLOCK; i++) {
        int code = (int)((block[i] - origin) * inverse + rounding);
        codes[i] = code < 0 ? 0 : code > last ? last : code;
    }
}

static void pack_tile(int bits, const uint8_t *tile, uint32_t *words) {
    memset(words, 0, TILE * bits / 8);
    for (int at = 0; at < TILE; at += GROUP) {
        int chunk = at / CHUNK, half = at / (4 * GROUP) % 2, shift = 8 * (at / GROUP % 4);
        uint32_t *group = words + GROUP * (bits == 8 ? 2 * chunk + half : chunk);
        if (bits < 8) shift += 4 * half;
        for (int word = 0; word < GROUP; word++) {
            uint32_t code = tile[at + word];
            group[word] |= (bits == 8 ? code : code & 15) << shift;
            if (bits != 5) continue;
            words[TILE / 8 + chunk / 4 * GROUP + word] |= code >> 4 << (shift + chunk % 4);
        }
    }
}

INLINE void encode(const block_type *type, cache_side side, int head_dim, const uint16_t *values,
                   int skip, uint8_t *page) {
    uint16_t *mean = (uint16_t *)page;
    store_mean(head_dim, values + skip * head_dim, TOKENS - skip, mean);
    for (int first = 0; first < head_dim; first += BLOCK) {
        uint8_t tile[TILE], *strip = page + strip_offset(type, head_dim, first);
        uint16_t *scales = (uint16_t *)strip;
        for (int token = 0; token < TOKENS; token++) {
            float block[BLOCK] = {0};
            for (int i = 0; token >= skip && i < BLOCK; i += LANES) {
                floats value = load_halves(values + token * head_dim + first + i);
                AT(floats, block + i) = value - load_halves(mean + first + i);
            }
            int codes[BLOCK];
            encode_block(type, block, scales + token, scales + TOKENS + token, codes);
            for (int i = 0; i < BLOCK; i++) tile[tile_index(side, token, i)] = codes[i];
        }
        pack_tile(type->bits, tile, (uint32_t *)(strip + codes_offset(type)));
    }
}

static void encode_keys(const void *type, int head_dim, const uint16_t *values, int skip,
                        uint8_t *page) {
    encode(type, KEYS, head_dim, values, skip, page);
}

static void encode_values(const void *type, int head_dim, const uint16_t *values, int skip,
                          uint8_t *page) {
    encode(type, VALUES, head_dim, values, skip, page);
}
