// Ternary types: (code - 1) * d, with a float16 d for every 128 values. See formats.cuh.
//
// Two lanes share a block of 128, and so a header. An even thread holds the first 64 values.
#pragma once

// Two bits a value.
struct PQ2_0 : Format<4, 2> {
    static constexpr int SHARERS = 2;
    using Packed = Codes<2, 64>;

    static DEVICE void pack(const u8 *row, int column, int columns, Row &strip) {
        if (column >= columns) return;
        const u8 *block = row + column / 128 * 34, *codes = block + 2 + column % 128 / 4;
        for (int i = 0; i < 64; ++i) Packed::put(strip.words, i, field(codes[i / 4], i % 4, 2));
        strip.header = read16(block);
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        UNROLL for (int i = 0; i < 4; ++i)
            out[i] = mul2(Packed::get(strip.words, 4 * piece + i, 1), low_twice(strip.header));
    }
};

// Five values a byte, as a fraction in base 3: times 3, it carries its first digit out. Bytes 0
// and 2 of a word give five pairs, and bytes 1 and 3 the next five. The header has d, and then a
// byte for each lane's last four values.
struct PTQ1_0 : Format<3, 4> {
    static constexpr int SHARERS = 2;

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
            const auto place = [&](int digit) { return 64 * lane + 60 + digit % 2 * 2 + digit / 2; };
            strip.header |= fraction(block, 4, place) << (16 + 8 * lane);
        }
    }

    static DEVICE void expand(const Row &strip, int piece, const u32 *, Pair *out) {
        constexpr u32 BYTES = 0x00ff00ff;
        UNROLL for (int i = 0; i < 4; ++i) {
            const int pair = 4 * piece + i;
            // Times 9, the last byte's copy starts at its third digit.
            u32 two = pair < 30 ? strip.words[min(pair / 10, 2)] >> pair / 5 % 2 * 8
                                : field(strip.header, 2 + threadIdx.x % 2, 8) * 0x90001;
            UNROLL for (int digit = 0; digit <= pair % 5; ++digit) two = (two & BYTES) * 3;
            // In a float16 of 4, bits 8 and 9 count whole numbers.
            const Pair codes = sub2(mask_or(two, 0x03000300, 0x44004400), 0x45004500);
            out[i] = mul2(codes, low_twice(strip.header));
        }
    }
};
