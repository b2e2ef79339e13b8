// Ternary types: (code - 1) * d, with a float16 d for every 128 values. See formats.cuh.
//
// Two lanes share a block of 128, and so a header. An even thread holds the first 64 values.
#pragma once

// (code - 1) * d in one instruction, for codes in bits 9 and 10, where a float16 reads them as
// code / 2^15. It is exact unless d * 2^15 overflows, which it does in no trained model.
struct Ternary {
    static constexpr u32 CODES = 0x06000600;

    static DEVICE bool is_usual(u32 header) { return !(header & 0x4000); }  // |d| < 2

    template <bool USUAL>
    static DEVICE Pair value(u32 codes, u32 header) {
        constexpr Pair LARGE = 0x78007800, ONE = 0x3c003c00, SIGNS = 0x80008000;
        const Pair d = low_twice(header);
        if (USUAL) return fma2(codes, mul2(d, LARGE), d ^ SIGNS);
        return mul2(fma2(codes, LARGE, ONE ^ SIGNS), d);
    }
};

// Two bits a value.
struct PQ2_0 : Format<4, 2> {
    static constexpr int SHARERS = 2;
    static constexpr bool TERNARY = true;
    using Packed = Codes<2, 64>;

    static DEVICE void pack(const u8 *row, int column, int columns, Row &strip) {
        if (column >= columns) return;
        const u8 *block = row + column / 128 * 34, *codes = block + 2 + column % 128 / 4;
        for (int i = 0; i < 64; ++i) Packed::put(strip.words, i, field(codes[i / 4], i % 4, 2));
        strip.header = read16(block);
    }

    template <bool USUAL = false>
    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const u32 codes = Plane<2>::merge(strip.words, 4 * piece + i, 9 - i % 2 * 4, 0);
            out[i] = Ternary::value<USUAL>(codes, strip.header);
        }
    }
};

// Five values a byte, as a fraction in base 3: times 3, it carries its first digit out. Bytes 0
// and 2 of a word give five pairs, and bytes 1 and 3 the next five. The header has d, and then a
// byte for each lane's last four values.
struct PTQ1_0 : Format<3, 4> {
    static constexpr int SHARERS = 2;
    static constexpr bool TERNARY = true;

    static DEVICE u32 stored_code(const u8 *block, int i) {
        const int first = i < 80 ? 0 : i < 120 ? 80 : 120, bytes = i < 80 ? 16 : i < 120 ? 8 : 2;
        u8 fraction = block[first / 5 + (i - first) % bytes];
        for (int digit = 0; digit < (i - first) / bytes; ++digit) fraction *= 3;
        return fraction * 3 >> 8;
    }

    // The byte of up to five values, given by their places in the block.
    template <class Place>
    static DEVICE u32 fraction(const u8 *block, int digits, Place place) {
        u32 number = 0;
        for (int i = 0; i < 5; ++i)
            number = 3 * number + (i < digits ? stored_code(block, place(i)) : 0);
        return (number * 256 + 242) / 243;
    }

    static DEVICE void pack(const u8 *row, int column, int columns, Row &strip) {
        if (column >= columns) return;
        const u8 *block = row + column / 128 * 28;
        for (int byte = 0; byte < 12; ++byte) {
            const int first = column % 128 + byte / 4 * 20 + byte % 2 * 10 + byte % 4 / 2;
            const auto place = [&](int digit) { return first + 2 * digit; };
            strip.words[byte / 4] |= fraction(block, 5, place) << byte % 4 * 8;
        }
        strip.header = read16(block + 26);
        for (int lane = 0; lane < 2; ++lane) {
            const auto place = [&](int digit) {
                return 64 * lane + 60 + digit % 2 * 2 + digit / 2;
            };
            strip.header |= fraction(block, 4, place) << (16 + 8 * lane);
        }
    }

    template <bool USUAL = false>
    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        constexpr u32 FRACTIONS = 0x01fe01fe;  // A bit higher, so that digits come out as CODES.
        UNROLL for (int i = 0; i < 4; ++i) {
            const int pair = 4 * piece + i;
            const u32 word = strip.words[min(pair / 10, 2)];
            u32 two = pair / 5 % 2 ? word >> 7 : word << 1;
            // Times 9, the last byte's copy starts at its third digit.
            if (pair >= 30) two = field(strip.header, 2 + threadIdx.x % 2, 8) * 0x90001 << 1;
            UNROLL for (int digit = 0; digit <= pair % 5; ++digit) two = (two & FRACTIONS) * 3;
            out[i] = Ternary::value<USUAL>(two & Ternary::CODES, strip.header);
        }
    }
};
