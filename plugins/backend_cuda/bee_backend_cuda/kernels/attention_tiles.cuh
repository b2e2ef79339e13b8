// How a tile of TILE keys or values reaches shared memory, as float16 lines.
//
// A side is fed in two moves, with a barrier between them. `stage` brings a page's encoded bytes
// in, and `fill` decodes them. Float16 needs no decoding: there `stage` only warms the L2 cache,
// and `fill` copies. Copies have landed after the next `sync_copies`.
#pragma once

#include "codecs.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int PIECES = HEAD_DIM / 8;

// CHANNELS pads a head with zeros. The eight more put eight lines on distinct banks.
using Line = u16[CHANNELS + 8];

DEVICE void sync_copies() {
    await_copies();
    __syncthreads();
}

// Start to copy `count` of at most MOST lines; `source(line)` is where each lies.
template <int MOST, class Source>
DEVICE void copy_lines(Line *lines, int count, Source source) {
    UNROLL for (int turn = 0; turn < (MOST * PIECES + THREADS - 1) / THREADS; ++turn) {
        const u32 i = turn * THREADS + threadIdx.x, line = i / PIECES, channel = i % PIECES * 8;
        if (i < count * PIECES) start_copy16(&lines[line][channel], source(line) + channel);
    }
}

template <int BYTES>
DEVICE void copy_bytes(u8 *target, const u8 *source) {
    UNROLL for (int turn = 0; turn < (BYTES / 16 + THREADS - 1) / THREADS; ++turn) {
        const int at = 16 * (turn * THREADS + threadIdx.x);
        if (at < BYTES) start_copy16(target + at, source + at);
    }
}

template <int BYTES>
DEVICE void prefetch_bytes(const u8 *source) {
    UNROLL for (int first = 0; first < BYTES; first += LINE * THREADS)
        if (first + LINE * threadIdx.x < BYTES) prefetch_line(source + first + LINE * threadIdx.x);
}

// The keys, or the values, of one head of one sequence.
template <class Codec, Side SIDE>
struct Feed {
    static constexpr int TILE_BYTES = TILE / STRIP_TOKENS * Codec::STRIP_BYTES;

    Line *lines;
    const u16 *window;
    int ring;

    static DEVICE u8 *staged() {
        __shared__ __align__(16) u8 bytes[Codec::PLAIN ? 16 : Codec::HEADER_BYTES + TILE_BYTES];
        return bytes;
    }

    static DEVICE const u8 *tile_in(const u8 *page, u32 key) {
        return page + Codec::HEADER_BYTES + key % PAGE_TOKENS / TILE * TILE_BYTES;
    }

    DEVICE const u16 *exact(u32 position) const { return window + u64(position % ring) * HEAD_DIM; }
    DEVICE const u16 *sink(int token) const { return window + u64(ring + token) * HEAD_DIM; }

    // Without a page, the tile is the window's. Nothing here waits, so it may run early.
    DEVICE void announce(const u8 *page, u32 key) const {
        if (!page) return prefetch_bytes<2 * TILE * HEAD_DIM>(reinterpret_cast<const u8 *>(exact(key)));
        prefetch_bytes<Codec::HEADER_BYTES>(page);
        prefetch_bytes<TILE_BYTES>(tile_in(page, key));
    }

    DEVICE void stage(const u8 *page, u32 key) const {
        if (!page || Codec::PLAIN) return PLAIN_AHEAD ? announce(page, key) : void();
        copy_bytes<Codec::HEADER_BYTES>(staged(), page);
        copy_bytes<TILE_BYTES>(staged() + Codec::HEADER_BYTES, tile_in(page, key));
    }

    DEVICE void fill_from_page(const u8 *page, u32 key) const {
        if constexpr (Codec::PLAIN) {
            const u16 *tokens = reinterpret_cast<const u16 *>(tile_in(page, key));
            const u16 *first_tokens = key == 0 ? sink(0) : tokens;
            copy_lines<TILE>(lines, TILE, [&](u32 line) {
                return (line < SINK_TOKENS ? first_tokens : tokens) + line * HEAD_DIM;
            });
        } else {
            constexpr int RUNS = TILE * HEAD_DIM / 32;
            UNROLL for (int turn = 0; turn < (RUNS + THREADS - 1) / THREADS; ++turn) {
                const u32 i = turn * THREADS + threadIdx.x, line = i % TILE, channel = i / TILE * 32;
                if (RUNS % THREADS && i >= RUNS) break;
                const u8 *strip = staged() + Codec::HEADER_BYTES + line / STRIP_TOKENS * Codec::STRIP_BYTES;
                Pair pairs[16];
                Codec::decode(staged(), strip, line % STRIP_TOKENS, channel, pairs);
                write_pairs(&lines[line][channel], pairs);
            }
            if (key != 0) return;
            __syncthreads();
            copy_lines<SINK_TOKENS>(lines, SINK_TOKENS, [&](u32 line) { return sink(line); });
        }
    }

    // `path` leads to a draft row of a tree, whose ancestors are gathered in order of depth.
    DEVICE void fill_from_window(u32 key, const int *path, int start, int depth) const {
        if (!path || key + TILE <= start) {
            const u16 *tokens = exact(key);
            return copy_lines<TILE>(lines, TILE, [&](u32 line) { return tokens + line * HEAD_DIM; });
        }
        _Pragma("unroll 1") for (u32 i = threadIdx.x; i < TILE * PIECES; i += THREADS) {
            const u32 line = i / PIECES, channel = i % PIECES * 8, below = key + line - start;
            start_copy16(&lines[line][channel], exact(below <= depth ? start + path[below] : key + line) + channel);
        }
    }
};
