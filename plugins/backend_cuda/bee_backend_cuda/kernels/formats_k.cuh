// The K types: blocks of 256 whose groups have small integer scales. See formats.cuh.
//
// Words: the codes, then one with the lane's group scales. The header is the block's d, or
// (d, -dmin). A strip takes as many bytes as in the file, except Q3_K's, which takes 2% more.
#pragma once

constexpr u32 NEGATE_HIGH = 0x80000000;

// d * scale * code - dmin * minimum, given the two integers in the halves of `integers`.
template <class Packed>
DEVICE void expand_with_minimum(const u32 *words, u32 header, u32 integers, int piece, Pair *out) {
    const Pair factors = mul2(sub2(integers | biased(0), biased(0)), header);
    UNROLL for (int i = 0; i < 4; ++i)
        out[i] =
            fma2(Packed::get(words, 4 * piece + i, 0), low_twice(factors), high_twice(factors));
}

// Q4_K and Q5_K: two groups of 32. Six bits each of scale 0, scale 1, minimum 0, minimum 1.
template <int BITS>
struct WithMinimum : Format<2 * BITS + 1, 0, true> {
    using Row = Strip<2 * BITS + 1>;
    using Packed = Codes<BITS, 64>;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * (16 + 32 * BITS), *scales = block + 4;
        const u8 *low = block + (BITS == 5 ? 48 : 16) + column % 256 / 2;
        for (int half = 0; half < 2; ++half) {
            const int group = column % 256 / 32 + half;
            for (int i = 0; i < 32; ++i) {
                const u32 high = BITS == 5 ? field(block[16 + i], group, 1) : 0;
                Packed::put(strip.words, 32 * half + i, field(low[i], half, 4) | high << 4);
            }
            for (int minimum = 0; minimum < 2; ++minimum) {
                const u32 first = scales[group % 4 + 4 * minimum];
                const u32 integer =
                    group < 4 ? first & 63 : field(scales[group + 4], minimum, 4) | first >> 6 << 4;
                strip.words[Packed::WORDS] |= integer << (6 * half + 12 * minimum);
            }
        }
        strip.header = read32(block) ^ NEGATE_HIGH;
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        const u32 bits = strip.words[Packed::WORDS] >> piece / 4 * 6;
        const u32 integers = mask_or(bits << 4, 0x3f0000, bits & 0x3f);
        expand_with_minimum<Packed>(strip.words, strip.header, integers, piece, out);
    }
};

using Q4_K = WithMinimum<4>;
using Q5_K = WithMinimum<5>;

// Two bits of value `i` of a block, as Q2_K, Q3_K and the top of Q6_K store them.
DEVICE u32 two_bits(const u8 *bytes, int i) {
    return field(bytes[i / 128 * 32 + i % 32], i % 128 / 32, 2);
}

// Four groups of 16: four scales in the low half of the word, four minima in the high half.
struct Q2_K : Format<5, 4> {
    using Packed = Codes<2, 64>;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 84;
        for (int i = 0; i < 64; ++i)
            Packed::put(strip.words, i, two_bits(block + 16, column % 256 + i));
        for (int group = 0; group < 4; ++group) {
            const u32 both = block[column % 256 / 16 + group];
            strip.words[4] |= ((both & 15) | both >> 4 << 16) << 4 * group;
        }
        strip.header = read32(block + 80) ^ NEGATE_HIGH;
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        const u32 integers = strip.words[4] >> piece / 2 * 4 & 0x000f000f;
        expand_with_minimum<Packed>(strip.words, strip.header, integers, piece, out);
    }
};

// Four groups of 16, with six bits of scale each.
struct Q3_K : Format<7, 0, true> {
    using Packed = Codes<3, 64>;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 110, *scales = block + 96;
        for (int i = 0; i < 64; ++i) {
            const int at = column % 256 + i;
            Packed::put(strip.words, i,
                        two_bits(block + 32, at) | field(block[at % 32], at / 32, 1) << 2);
        }
        for (int i = 0; i < 4; ++i) {
            const int group = column % 256 / 16 + i;
            const u32 high = field(scales[8 + group % 4], group / 4, 2);
            strip.words[6] |= (field(scales[group % 8], group / 8, 4) | high << 4) << 6 * i;
        }
        strip.header = read16(block + 108);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        const Pair integer =
            sub2(mask_or(strip.words[6] >> piece / 2 * 6, 63, biased(0)), biased(32));
        const Pair scale = low_twice(mul2(integer, strip.header));
        UNROLL for (int i = 0; i < 4; ++i)
            out[i] = mul2(Packed::get(strip.words, 4 * piece + i, 4), scale);
    }
};

// Four groups of 16, with a byte of scale each.
struct Q6_K : Format<13, 2> {
    using Packed = Codes<6, 64>;

    static DEVICE void pack(const u8 *row, int column, int, Row &strip) {
        const u8 *block = row + column / 256 * 210;
        for (int i = 0; i < 64; ++i) {
            const int at = column % 256 + i;
            const u32 low = field(block[at / 128 * 64 + at % 64], at % 128 / 64, 4);
            Packed::put(strip.words, i, low | two_bits(block + 128, at) << 4);
        }
        strip.words[12] = read32(block + 192 + column % 256 / 16) ^ 0x80808080;
        strip.header = read16(block + 208);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        const Pair scales =
            mul2(byte_pair(strip.words[12], piece / 4, 128), low_twice(strip.header));
        UNROLL for (int i = 0; i < 4; ++i)
            out[i] =
                mul2(Packed::get(strip.words, 4 * piece + i, 32), half_of(scales, piece / 2 % 2));
    }
};
