// A matrix on the device: tiles of 16 rows, each a run of steps in the order of their columns.
//
// A step holds what one warp needs for PIECES pieces. Lane 4g + t has the strips of rows g and
// g + 8, word by word. Those words are stored in planes of 16 bytes a lane, so that every load is
// coalesced, then a plane of 8 bytes if the count is odd, then the headers.
#pragma once

#include "formats.cuh"

// Of one matrix, whose rows are padded to a multiple of 32.
DEVICE int tile_count(int rows) { return (rows + 31) / 32 * 2; }

template <class F>
struct Step {
    static constexpr int HEADERS_AT = 256 * F::WORDS;
    static constexpr int BYTES = HEADERS_AT + 64 / F::SHARERS * F::HEADER;
    static constexpr int PER_BLOCK = 8 / F::PIECES;

    typename F::Row upper, lower;

    // The first column of a lane's strip.
    static DEVICE int column(int step, int lane) {
        return step / PER_BLOCK * 256 + lane % 4 * 64 + step % PER_BLOCK * 8 * F::PIECES;
    }

    DEVICE void load(const u8 *step) {
        const int lane = lane_id();
        UNROLL for (int i = 0; i + 1 < F::WORDS; i += 2) {
            const uint4 four = stream16(step + 256 * i + 16 * lane);
            upper.words[i] = four.x, lower.words[i] = four.y;
            upper.words[i + 1] = four.z, lower.words[i + 1] = four.w;
        }
        if constexpr (F::WORDS % 2) {
            const uint2 two = stream8(step + HEADERS_AT - 256 + 8 * lane);
            upper.words[F::WORDS - 1] = two.x, lower.words[F::WORDS - 1] = two.y;
        }
        const u8 *headers = step + HEADERS_AT + lane / F::SHARERS * 2 * F::HEADER;
        if constexpr (F::HEADER == 2) upper.header = read<u32>(headers);
        if constexpr (F::HEADER == 4) {
            const uint2 two = read<uint2>(headers);
            upper.header = two.x, lower.header = two.y;
        }
    }

    // Complete the headers. Apart from `load`, because this waits for the bytes to arrive.
    DEVICE void settle() {
        if constexpr (F::HEADER == 2) lower.header = upper.header >> 16;
        if constexpr (F::SPREAD) {
            const int quad = lane_id() & 28;
            const u32 mine = pick_bytes(upper.words[F::WORDS - 1], lower.words[F::WORDS - 1], 0x73);
            const u32 two = pick_bytes(mine, __shfl_xor_sync(WARP, mine, 1), 0x5140);
            const u32 low = __shfl_sync(WARP, two, quad), high = __shfl_sync(WARP, two, quad + 2);
            upper.header = pick_bytes(low, high, 0x5410);
            lower.header = pick_bytes(low, high, 0x7632);
        }
    }

    // Write one strip of row `row` of the tile, as quad lane `t`.
    static DEVICE void store(u8 *step, int row, int t, typename F::Row &strip) {
        const int lane = row % 8 * 4 + t, side = row / 8;
        if (F::SPREAD) strip.words[F::WORDS - 1] |= field(strip.header, t, 8) << 24;
        for (int i = 0; i < F::WORDS; ++i) {
            const int lane_bytes = i / 2 < F::WORDS / 2 ? 16 : 8;
            write(step + i / 2 * 512 + lane * lane_bytes + i % 2 * 8 + side * 4, strip.words[i]);
        }
        u8 *header = step + HEADERS_AT + (lane / F::SHARERS * 2 + side) * F::HEADER;
        if (F::HEADER == 2 && t % F::SHARERS == 0) write<u16>(header, strip.header);
        if (F::HEADER == 4 && t % F::SHARERS == 0) write<u32>(header, strip.header);
    }
};
