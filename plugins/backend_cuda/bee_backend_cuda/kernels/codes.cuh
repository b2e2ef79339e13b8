// Small integers, packed so that a few instructions turn them into pairs of float16.
//
// A float16 of 1024 has a last place of 1, so OR-ing a code into it gives 1024 + code, and a
// subtraction finishes the job. A float16 of 64 does the same for a code four bits higher.
#pragma once

#include "common.cuh"

// The float16 pair (1024 + offset, 1024 + offset).
DEVICE constexpr Pair biased(int offset) { return (0x6400 + offset) * 0x10001u; }

// 1024 plus bytes 0 and 1 (half 0) or 2 and 3 (half 1).
DEVICE Pair biased_bytes(u32 bytes, int half) {
    return pick_bytes(bytes, pinned(0x64646464), half ? 0x4342 : 0x4140);
}

// Those bytes, less `offset`.
DEVICE Pair byte_pair(u32 bytes, int half, int offset) {
    return sub2(biased_bytes(bytes, half), biased(offset));
}

// BITS bits (1, 2 or 4) of each value, BITS words for 32 values. A pair's values lie 16 bits
// apart, and the next pair lies 4 bits higher, so one shift serves two pairs.
template <int BITS>
struct Plane {
    static DEVICE constexpr int word(int value) { return value * BITS / 32; }

    static DEVICE constexpr int shift(int value) {
        const int four = value % (32 / BITS) / 4, per_nibble = 4 / BITS;
        return four % per_nibble * BITS + four / per_nibble * 8 + value / 2 % 2 * 4 +
               value % 2 * 16;
    }

    static DEVICE void put(u32 *words, int value, u32 code) {
        words[word(value)] |= (code & ((1 << BITS) - 1)) << shift(value);
    }

    // OR a pair's bits into `others`, from bit `at` on, or from four higher for an odd pair.
    static DEVICE u32 merge(const u32 *words, int pair, int at, u32 others) {
        const int to = at + pair % 2 * 4, right = shift(2 * pair) - to;
        const u32 bits = words[word(2 * pair)];
        return mask_or(right >= 0 ? bits >> right : bits << -right,
                       ((1 << BITS) - 1) * 0x10001u << to, others);
    }
};

// COUNT codes of BITS bits: whole bytes, or a plane of 2 or 4 bits and then one of the rest.
template <int BITS, int COUNT>
struct Codes {
    static constexpr int WORDS = BITS * COUNT / 32;
    static constexpr int LOW = BITS < 4 ? 2 : 4, HIGH = BITS - LOW, LOW_WORDS = LOW * COUNT / 32;

    static DEVICE void put(u32 *words, int value, u32 code) {
        if constexpr (BITS == 8) {
            words[value / 4] |= code << value % 4 * 8;
        } else {
            Plane<LOW>::put(words, value, code);
            if constexpr (HIGH > 0) Plane<HIGH>::put(words + LOW_WORDS, value, code >> LOW);
        }
    }

    // Codes 2 * pair and 2 * pair + 1, less `offset`, exactly.
    static DEVICE Pair get(const u32 *words, int pair, int offset) {
        if constexpr (BITS == 8) {
            return byte_pair(words[pair / 2], pair % 2, offset);
        } else {
            const Pair base = pair % 2 ? 0x54005400 : 0x64006400;
            Pair codes = Plane<LOW>::merge(words, pair, 0, base);
            if constexpr (HIGH > 0) codes = Plane<HIGH>::merge(words + LOW_WORDS, pair, LOW, codes);
            return sub2(codes, base + (offset * 0x10001u << pair % 2 * 4));
        }
    }
};

// Up to 16 whole numbers within a signed byte, kept in four registers.
struct Levels {
    u32 words[4];

    template <class Table>
    DEVICE constexpr Levels(const Table &table, int count) : words{} {
        for (int i = 0; i < count; ++i) words[i / 4] |= u32(table[i] + 128) << i % 4 * 8;
    }

    // 128 + the level of each of the low four nibbles, which are under 8.
    DEVICE u32 of_eight(u32 nibbles) const {
        return pick_bytes(pinned(words[0]), words[1], nibbles);
    }

    // The same for any nibbles, given as their low three bits and their top bit moved down one.
    DEVICE u32 of_sixteen(u32 low, u32 top) const {
        return pick_bytes(of_eight(low), pick_bytes(pinned(words[2]), words[3], low), top);
    }

    // The levels of eight nibbles, lowest first.
    DEVICE void expand(u32 nibbles, Pair *out) const {
        const u32 low = nibbles & 0x77777777, top = mask_or(nibbles >> 1, 0x44444444, 0x32103210);
        UNROLL for (int half = 0; half < 2; ++half) {
            const u32 bytes = of_sixteen(low >> 16 * half, top >> 16 * half);
            out[2 * half] = byte_pair(bytes, 0, 128);
            out[2 * half + 1] = byte_pair(bytes, 1, 128);
        }
    }
};

// 32 float16 values from an address that is a multiple of 16.
DEVICE void read_pairs(const u8 *source, Pair (&out)[16]) {
    UNROLL for (int i = 0; i < 16; i += 4) {
        const uint4 four = read<uint4>(source + 4 * i);
        out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
    }
}

DEVICE void write_pairs(u16 *target, const Pair (&pairs)[16]) {
    UNROLL for (int i = 0; i < 16; i += 4)
        write(target + 2 * i, make_uint4(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]));
}
