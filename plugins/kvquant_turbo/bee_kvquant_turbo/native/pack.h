// Store one run's choices as planes: the inverse of expand.h.
#pragma once

#include "layout.h"

INLINE void pack_starts(cache_side side, const uint8_t *starts, uint32_t *path) {
    uint8_t *stored = (uint8_t *)path;
    for (int token = 0; token < TOKENS; token++) {
        for (int step = 0; step < MEMORY; step++) {
            int word = step / 4 * KEYS + token % 16, byte = step % 4, layer = token / 16;
            if (side == VALUES) {
                word = path_word(side, token % 32 / 8 * RUN) - MEMORY + step;
                byte = token / 32, layer = token % 8;
            }
            stored[4 * word + byte] |= (starts[token] >> (MEMORY - 1 - step) & 1) << layer;
        }
    }
}

// `path_bits` and `starts` count only with a trellis. Path bits then take the place of subsets.
INLINE void pack_run(const turbo_codebook *book, cache_side side, uint8_t (*indices)[TOKENS],
                     uint8_t (*path_bits)[TOKENS], const uint8_t *starts, uint32_t *run) {
    const int bits = book->bits, has_trellis = book->has_trellis;
    uint8_t tile[4 * TILE_QUADS];
    for (int channel = 0; channel < RUN; channel++) {
        for (int token = 0; token < TOKENS; token++) {
            int code = indices[channel][token];
            if (has_trellis) code = (code & ~3) | path_bits[channel][token];
            tile[tile_byte(side, token, channel)] = code;
        }
    }
    uint32_t *path = run + (bits - 1) * PLANE_WORDS;
    if (has_trellis) {
        memset(path, 0, 4 * (START_WORDS + PLANE_WORDS));
        pack_starts(side, starts, path);
    }
    for (int word = 0; word < PLANE_WORDS; word += LANES) {
        const uint8_t *layers = tile + 4 * first_layer(side, word);
        words parts[4];
        for (int i = 0; i < 4; i++) {
            words high = AT(words, layers + 4 * (i + 4) * side);
            parts[i] = AT(words, layers + 4 * i * side) | high << 4;
        }
        if (bits < 4) {
            trade_fields(&parts[0], &parts[2], 2);
            trade_fields(&parts[1], &parts[3], 2);
        }
        if (bits + has_trellis == 3) trade_fields(&parts[2], &parts[3], 1);
        if (has_trellis) {
            trade_fields(&parts[0], &parts[1], 1);
            AT(words, path + path_word(side, word)) = parts[0];
        }
        for (int plane = 0; plane < bits - has_trellis; plane++) {
            AT(words, run + plane * PLANE_WORDS + word) = parts[2 * has_trellis + plane];
        }
    }
}
