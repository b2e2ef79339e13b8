// Where a block type's bytes lie on the CPU.
//
// Page   The f16 mean [head_dim], then a strip for each 32 channels.
// Strip  f16 scales [128 tokens]; f16 minima [128 tokens], if the type has them; then the codes
//        of a tile. Keys are summed over channels and values over tokens, so a key tile is
//        [32 channels][128 tokens] and a value tile the transpose: lanes are results in both.
// Codes  A tile is 64 chunks of two halves. A half's code 8 b + w is byte b of word w, in a group
//        of eight 32-bit words, so shifts and masks make whole vectors. With 8 bits each half has
//        a group; otherwise the two are the low and high nibbles of one. Fifth bits follow all
//        the nibbles: four chunks share a group, at bit 4 * half + chunk % 4 of each byte.
#pragma once

enum { TILE = TOKENS * BLOCK, CHUNK = 64, GROUP = 8 };

typedef enum { KEYS, VALUES } cache_side;

INLINE int tile_index(cache_side side, int token, int channel) {
    return side == KEYS ? channel * TOKENS + token : token * BLOCK + channel;
}

INLINE int codes_offset(const block_type *type) { return 2 * TOKENS * (1 + type->has_minimum); }

INLINE int strip_offset(const block_type *type, int head_dim, int channel) {
    return 2 * head_dim + channel / BLOCK * (codes_offset(type) + TILE * type->bits / 8);
}
