// Where a block type's bytes lie on the CPU.
//
// Page   The f16 mean [head_dim], then a strip for each 32 channels.
// Strip  f16 scales [128 tokens]; f16 minima [128 tokens], if the type has them; then the codes
//        of a tile. Keys are summed over channels and values over tokens, so a key tile is
//        [32 channels][128 tokens] and a value tile the transpose: lanes are results in both.
// Codes  Field i of 32-bit word w is code w + i * (number of words), so one load gives a whole
//        vector for each field. Fields are bytes or nibbles. Fifth bits follow the nibbles: bit
//        4 i + j of their word w completes field i of word w + 128 j.
#pragma once

enum { TILE = TOKENS * BLOCK, FIFTH_WORDS = TILE / 32 };

typedef enum { KEYS, VALUES } cache_side;

INLINE int tile_index(cache_side side, int token, int channel) {
    return side == KEYS ? channel * TOKENS + token : token * BLOCK + channel;
}

INLINE int codes_offset(const block_type *type) { return 2 * TOKENS * (1 + type->has_minimum); }

INLINE int strip_offset(const block_type *type, int head_dim, int channel) {
    return 2 * head_dim + channel / BLOCK * (codes_offset(type) + TILE * type->bits / 8);
}
