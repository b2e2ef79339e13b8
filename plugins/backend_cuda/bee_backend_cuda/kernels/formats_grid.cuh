// The IQ2 and IQ3 types: magnitudes from a grid, a sign each, and a 4-bit scale. See formats.cuh.
//
// `grid` holds four magnitudes a word, as bytes. The header is the block's d. A strip keeps the
// file's fields as they are and only gathers the lane's share of each.
#pragma once

// Eight values: `unit` * d * (2 * integer + 1) * magnitude, negated where `signs` has a bit.
DEVICE void expand_grid(u32 first, u32 second, u32 signs, u32 header, u32 integer, float unit,
                        Pair *out) {
    const float scale = from_half(header) * unit * (2 * integer + 1);
    const Pair scales = to_pair(scale, scale), offsets = mul2(scales, biased(0) | 0x80008000);
    const u32 spread = signs * 0x8001;  // Puts the signs of a pair 16 bits apart.
    UNROLL for (int i = 0; i < 4; ++i) {
        const Pair magnitudes = fma2(biased_bytes(i < 2 ? first : second, i % 2), scales, offsets);
        out[i] = magnitudes ^ (spread << (15 - 2 * i) & 0x80008000);
    }
}

// The eighth sign makes the count of negative values even.
DEVICE u32 with_parity(u32 seven) { return seven | (__popc(seven) & 1) << 7; }

DEVICE void copy_words(u32 *words, const u8 *bytes, int count) {
    for (int i = 0; i < count; ++i) words[i] = read32(bytes + 4 * i);
}

// Words: 16 grid indices, then for each group of 32 four times 7 signs and the scale.
struct IQ3_XXS : Format<6, 2> {
    static constexpr int GRID_WORDS = 256;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 98;
        copy_words(strip.words, block + 2 + column % 256 / 4, 4);
        copy_words(strip.words + 4, block + 66 + column % 256 / 8, 2);
        strip.header = read16(block);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *grid, Pair *out) {
        const u32 indices = strip.words[piece / 2], group = strip.words[4 + piece / 4];
        const u32 signs = with_parity(field(group, piece % 4, 7));
        expand_grid(grid[field(indices, piece % 2 * 2, 8)],
                    grid[field(indices, piece % 2 * 2 + 1, 8)], signs, strip.header, group >> 28,
                    0.25f, out);
    }
};

// Words: 16 grid indices, 64 signs, then the indices' ninth bits and two scales.
struct IQ3_S : Format<7, 0, true> {
    static constexpr int GRID_WORDS = 512;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 110;
        const int lane = column % 256 / 64;
        copy_words(strip.words, block + 2 + 16 * lane, 4);
        copy_words(strip.words + 4, block + 74 + 8 * lane, 2);
        strip.words[6] = read16(block + 66 + 2 * lane) | block[106 + lane] << 16;
        strip.header = read16(block);
    }

    static DEVICE u32 index(const Row &strip, int i) {
        return field(strip.words[i / 4], i % 4, 8) | field(strip.words[6], i, 1) << 8;
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *grid, Pair *out) {
        expand_grid(grid[index(strip, 2 * piece)], grid[index(strip, 2 * piece + 1)],
                    field(strip.words[4 + piece / 4], piece % 4, 8), strip.header,
                    field(strip.words[6], 4 + piece / 4, 4), 1.0f, out);
    }
};

// Words: 8 grid indices, 64 signs, then the indices' top two bits and four scales.
struct IQ2_S : Format<5, 2> {
    static constexpr int GRID_WORDS = 2048;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 82;
        const int lane = column % 256 / 64;
        copy_words(strip.words, block + 2 + 8 * lane, 2);
        copy_words(strip.words + 2, block + 34 + 8 * lane, 2);
        strip.words[4] = read16(block + 66 + 2 * lane) | read16(block + 74 + 2 * lane) << 16;
        strip.header = read16(block);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *grid, Pair *out) {
        const u32 index =
            field(strip.words[piece / 4], piece % 4, 8) | field(strip.words[4], piece, 2) << 8;
        const uint2 entry = read<uint2>(grid + 2 * index);
        expand_grid(entry.x, entry.y, field(strip.words[2 + piece / 4], piece % 4, 8), strip.header,
                    field(strip.words[4], 4 + piece / 2, 4), 0.125f, out);
    }
};

// Words: 8 times a grid index of nine bits and 7 signs, then four scales.
struct IQ2_XS : Format<5, 0, true> {
    static constexpr int GRID_WORDS = 1024;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 74;
        copy_words(strip.words, block + 2 + column % 256 / 4, 4);
        strip.words[4] = read16(block + 66 + column % 256 / 32);
        strip.header = read16(block);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *grid, Pair *out) {
        const u32 both = field(strip.words[piece / 2], piece % 2, 16);
        const uint2 entry = read<uint2>(grid + 2 * (both & 511));
        expand_grid(entry.x, entry.y, with_parity(both >> 9), strip.header,
                    field(strip.words[4], piece / 2, 4), 0.125f, out);
    }
};

// Words: for each group of 32, its 4 grid indices, then four times 7 signs and the scale.
struct IQ2_XXS : Format<4, 2> {
    static constexpr int GRID_WORDS = 512;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 66;
        copy_words(strip.words, block + 2 + column % 256 / 4, 4);
        strip.header = read16(block);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *grid, Pair *out) {
        const u32 indices = strip.words[piece / 4 * 2], group = strip.words[piece / 4 * 2 + 1];
        const uint2 entry = read<uint2>(grid + 2 * field(indices, piece % 4, 8));
        expand_grid(entry.x, entry.y, with_parity(field(group, piece % 4, 7)), strip.header,
                    group >> 28, 0.125f, out);
    }
};
