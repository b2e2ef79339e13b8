// Weight types with a float16 scale for every 32 values. See formats.cuh.
#pragma once

// scale * (code - offset), or scale * code + minimum. Words: codes, two scales, two minima.
template <int BITS, bool MINIMUM>
struct Even : Format<2 * BITS + 1 + MINIMUM> {
    using Row = Strip<2 * BITS + 1 + MINIMUM>;
    using Packed = Codes<BITS, 64>;
    static constexpr int FACTOR_BYTES = MINIMUM ? 4 : 2;

    static DEVICE u32 code(const u8 *codes, int i) {
        if (BITS == 8) return codes[i] ^ 0x80;
        if (BITS == 4) return nibble_of_32(codes, i);
        return nibble_of_32(codes + 4, i) | field(codes[i / 8], i % 8, 1) << 4;
    }

    static DEVICE void pack(const u8 *row, int column, int columns, Row &strip) {
        for (int group = 0; group < 2 && column + 32 * group < columns; ++group) {
            const u8 *block = row + (column / 32 + group) * (FACTOR_BYTES + 4 * BITS);
            for (int i = 0; i < 32; ++i)
                Packed::put(strip.words, 32 * group + i, code(block + FACTOR_BYTES, i));
            for (int factor = 0; factor <= MINIMUM; ++factor)
                strip.words[Packed::WORDS + factor] |= read16(block + 2 * factor) << 16 * group;
        }
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        const Pair scale = half_of(strip.words[Packed::WORDS], piece / 4);
        const Pair minimum = half_of(strip.words[Packed::WORDS + MINIMUM], piece / 4);
        UNROLL for (int i = 0; i < 4; ++i) {
            const Pair codes =
                Packed::get(strip.words, 4 * piece + i, MINIMUM ? 0 : 1 << (BITS - 1));
            out[i] = MINIMUM ? fma2(codes, scale, minimum) : mul2(codes, scale);
        }
    }
};

using Q4_0 = Even<4, false>;
using Q4_1 = Even<4, true>;
using Q5_0 = Even<5, false>;
using Q5_1 = Even<5, true>;
using Q8_0 = Even<8, false>;

struct Group {
    const u8 *nibbles;
    float scale;
};

// scale * levels[code]. Words: nibbles in order, then two scales.
template <class Source>
struct Uneven : Format<9> {
    static DEVICE void pack(const u8 *row, int column, int columns, Row &strip) {
        for (int half = 0; half < 2 && column + 32 * half < columns; ++half) {
            const Group group = Source::group(row, column / 32 + half);
            for (int i = 0; i < 32; ++i)
                strip.words[4 * half + i / 8] |= nibble_of_32(group.nibbles, i) << i % 8 * 4;
            strip.words[8] |= u32(to_half(group.scale)) << 16 * half;
        }
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        constexpr Levels levels = Source::levels();
        levels.expand(strip.words[piece], out);
        UNROLL for (int i = 0; i < 4; ++i)
            out[i] = mul2(out[i], half_of(strip.words[8], piece / 4));
    }
};

struct IQ4_NL : Uneven<IQ4_NL> {
    static DEVICE constexpr Levels levels() {
        constexpr int table[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
        return Levels(table, 16);
    }

    static DEVICE Group group(const u8 *row, int index) {
        return {row + 18 * index + 2, from_half(read16(row + 18 * index))};
    }
};

struct IQ4_XS : Uneven<IQ4_XS> {
    static DEVICE constexpr Levels levels() { return IQ4_NL::levels(); }

    static DEVICE Group group(const u8 *row, int index) {
        const u8 *block = row + index / 8 * 136;
        const int i = index % 8;
        const int scale = field(read32(block + 4), i, 4) | field(read16(block + 2), i, 2) << 4;
        return {block + 8 + 16 * i, from_half(read16(block)) * (scale - 32)};
    }
};

struct MXFP4 : Uneven<MXFP4> {
    static DEVICE constexpr Levels levels() {
        constexpr int table[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
        return Levels(table, 16);
    }

    static DEVICE Group group(const u8 *row, int index) {
        return {row + 17 * index + 1, 0.5f * __uint_as_float(u32(row[17 * index]) << 23)};
    }
};
