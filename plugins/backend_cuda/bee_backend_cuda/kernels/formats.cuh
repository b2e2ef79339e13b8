// Weight types: how each is repacked at load, and how it is expanded for the tensor cores.
//
// A strip is what one lane needs of one row in one step: 8 * PIECES consecutive values of the
// lane's 64 in a block of 256. Each format has
//
//   pack(row, column, columns, strip)   fill a zeroed strip from a GGUF row, from `column` on
//   expand(strip, piece, grid, out)     eight of its values, as four float16 pairs
//
// `header` holds the factors of the whole block. They are stored once for SHARERS lanes: in
// HEADER bytes of their own or, if SPREAD, one byte in the top of each lane's last word.
//
// Error   A group's scale is rounded to float16, and so is each value: about 2^-11 of its size.
#pragma once

#include "codes.cuh"

template <int WORDS>
struct Strip {
    u32 words[WORDS];
    u32 header;
};

template <int WORDS_, int HEADER_ = 0, bool SPREAD_ = false, int PIECES_ = 8>
struct Format {
    static constexpr int WORDS = WORDS_, HEADER = HEADER_, PIECES = PIECES_, GRID_WORDS = 0;
    static constexpr int SHARERS = 4;
    static constexpr bool SPREAD = SPREAD_, TERNARY = false;
    using Row = Strip<WORDS>;
};

// GGUF blocks are not aligned.
DEVICE u32 read16(const u8 *bytes) { return bytes[0] | bytes[1] << 8; }
DEVICE u32 read32(const u8 *bytes) { return read16(bytes) | read16(bytes + 2) << 16; }
DEVICE u32 field(u32 bits, int index, int width) {
    return bits >> index * width & ((1 << width) - 1);
}
DEVICE u32 nibble_of_32(const u8 *bytes, int value) {
    return field(bytes[value % 16], value / 16, 4);
}
DEVICE Pair half_of(Pair pair, int which) { return which ? high_twice(pair) : low_twice(pair); }

// Unquantised types all become float16.
template <class Source>
struct Floats : Format<16, 0, false, 4> {
    static DEVICE void pack(const u8 *row, int column, int columns, Row &strip) {
        for (int i = 0; i < 32 && column + i < columns; ++i)
            strip.words[i / 2] |= u32(to_half(Source::value(row, column + i))) << i % 2 * 16;
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        UNROLL for (int i = 0; i < 4; ++i) out[i] = strip.words[4 * piece + i];
    }
};

struct F32 : Floats<F32> {
    static DEVICE float value(const u8 *row, int i) { return __uint_as_float(read32(row + 4 * i)); }
};

struct F16 : Floats<F16> {
    static DEVICE float value(const u8 *row, int i) { return from_half(read16(row + 2 * i)); }
};

struct BF16 : Floats<BF16> {
    static DEVICE float value(const u8 *row, int i) {
        return __uint_as_float(read16(row + 2 * i) << 16);
    }
};

#include "formats_grid.cuh"
#include "formats_k.cuh"
#include "formats_small.cuh"
#include "formats_ternary.cuh"
