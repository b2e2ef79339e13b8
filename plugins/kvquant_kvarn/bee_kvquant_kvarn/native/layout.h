// Where a page keeps its codes. format.py says what they mean.
//
// Quads   Quad k of a column is a word with the codes of rows k, k + R/4, k + 2R/4 and k + 3R/4, one
//         to a byte: what a byte dot product takes. A vector holds a quad of neighbouring columns,
//         so no product has to add across lanes.
// Planes  Eight quads of a column fill `bits` words. The codes are cut into planes of 8, 4, 2 or 1
//         bits, by the binary digits of `bits`, so that a shift and a mask extract each.
// Order   [strip of columns][eight quads][word][column]; then scale, zero and other, in float16.
#pragma once

enum { STRIP = 64, GROUP_QUADS = 8 };

typedef struct {
    int bits, rows, columns;
    uint32_t *codes;
    uint16_t *scale, *zero, *other;
} tile;

INLINE tile tile_at(const uint8_t *page, const void *context, int rows, int columns) {
    int32_t bits;
    memcpy(&bits, context, sizeof bits);
    uint16_t *scale = (uint16_t *)(page + rows * columns * bits / 8);
    return (tile){bits, rows, columns, (uint32_t *)page, scale, scale + rows, scale + 2 * rows};
}

// The first word of the group that holds `quad`, in a column's strip.
INLINE uint32_t *group_at(const tile *t, int quad, int column) {
    const int groups = t->rows / 4 / GROUP_QUADS, group = column / STRIP * groups + quad / GROUP_QUADS;
    return t->codes + group * t->bits * STRIP + column % STRIP;
}

// For each plane: its `width`, and `low`, which is both its first bit of a code and its first word.
#define EACH_PLANE(bits)                                                      \
    UNROLLED for (int width = 8; width; width /= 2)                           \
        for (int low = (bits) & ~(2 * width - 1), once = (bits) & width; once; once = 0)

INLINE uint32_t plane_mask(int width) { return 0x01010101u * ((1u << width) - 1); }

// Quad `i` of a group.
INLINE words unpack_quad(const uint32_t *group, int i, int bits) {
    words quad = {0};
    EACH_PLANE(bits) {
        const words word = AT(words, group + (low + i * width / 8) * STRIP);
        quad |= (word >> i * width % 8 & plane_mask(width)) << low;
    }
    return quad;
}

// Into a group that was zeroed.
INLINE void pack_quad(uint32_t *group, int i, int bits, words quad) {
    EACH_PLANE(bits) {
        const words plane = quad >> low & plane_mask(width);
        AT(words, group + (low + i * width / 8) * STRIP) |= plane << i * width % 8;
    }
}
