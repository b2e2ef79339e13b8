// Where a page's bytes lie on the CPU. The order is the same for every instruction set.
//
// Page   The f16 mean [head_dim]; f16 scales [blocks][128 tokens]; then each run of 64 channels.
// Tile   A run expanded to one byte a value, as 2,048 quads: 32-bit words whose four bytes an
//        integer dot product sums. Keys are summed over channels and values over tokens, so
//          a key tile is   [16 rows][128 tokens]: byte b of row r is channel r + 16 b;
//          a value tile is [32 rows][64 channels]: byte b of row r is token r + 32 b.
//        Lanes are then results, and nothing is ever summed across lanes.
// Plane  256 words that hold one bit of each value of a tile. Bit i of each byte belongs to layer
//        i: eight quads a fixed distance apart, which a shift and a mask separate.
// Run    A plane for each bit of a symbol. Planes are stored already interleaved, in pairs or
//        fours, as far as the type allows. With a trellis the last plane holds path bits, and
//        consecutive channels lie in different words, so that its parities need no shifts.
#pragma once

enum {
    TILE_QUADS = TOKENS * RUN / 4,
    PLANE_WORDS = TILE_QUADS / 8,
    MEMORY = 8,  // Earlier path bits that a level depends on.
    START_WORDS = TOKENS * MEMORY / 32,
    HIGH_TAPS = 0515,
    LOW_TAPS = 0362,
};

// A side's value is the distance between the layers of its tile, in quads.
typedef enum { KEYS = 16, VALUES = RUN } cache_side;

INLINE int first_layer(cache_side side, int word) {
    return word / (int)side * 8 * (int)side + word % (int)side;
}

INLINE int tile_byte(cache_side side, int token, int channel) {
    if (side == KEYS) return 4 * (channel % 16 * TOKENS + token) + channel / 16;
    return 4 * (token % 32 * RUN + channel) + token / 32;
}

// Where a plane's word lies among the path bits. A key's starts come first, as if they were
// channels 0 to 7 of a plane of two rows. A value's starts precede channel 0, row by row.
INLINE int path_word(cache_side side, int word) {
    return side == KEYS ? START_WORDS + word : word + (word / RUN + 1) * MEMORY;
}

INLINE int run_bytes(const turbo_codebook *book) {
    return 4 * (book->bits * PLANE_WORDS + book->has_trellis * START_WORDS);
}

INLINE int scales_offset(const turbo_codebook *book, int head_dim, int channel) {
    return 2 * (head_dim + (book->block == RUN ? channel / RUN : channel / MAX_BLOCK) * TOKENS);
}

INLINE int run_offset(const turbo_codebook *book, int head_dim, int channel) {
    return scales_offset(book, head_dim, head_dim) + channel / RUN * run_bytes(book);
}

// Trade the high fields of `a` for the low fields of `b`, where fields are 1 or 2 bits wide.
// That interleaves two planes, or two pairs of planes; doing it again undoes it.
INLINE void trade_fields(words *a, words *b, int width) {
    words differing = ((*a >> width) ^ *b) & (width == 1 ? 0x55555555u : 0x33333333u);
    *a ^= width == 1 ? differing + differing : differing << width;
    *b ^= differing;
}
