// How a tile of TILE keys or values reaches shared memory, as float16 lines.
//
// A feed makes two moves, with a barrier between them: `stage` brings in a page's encoded bytes,
// and `fill` decodes them. Float16 needs no staging, and its `fill` only copies. Copies have landed
// after the next `sync_copies`. `announce` warms the L2 cache, and may run before the kernel waits.
#pragma once

#include "attention_job.cuh"

constexpr int PIECES = HEAD_DIM / 8;

// CHANNELS pads a head with zeros. The eight more put eight lines on distinct banks.
using Line = u16[CHANNELS + 8];

// Start to copy COUNT consecutive tokens.
template <int COUNT>
DEVICE void copy_tokens(Line *lines, const u16 *tokens) {
    share_out<COUNT * PIECES>(
        [&](u32 i) { start_copy16(&lines[i / PIECES][i % PIECES * 8], tokens + 8 * i); });
}

// The keys, or the values, of one head of one sequence, from its pages.
template <class Codec, Side SIDE>
struct PageFeed {
    static constexpr bool STAGED = !Codec::PLAIN;
    static constexpr int HEADER_BYTES = Codec::HEADER_BYTES,
                         TILE_BYTES = TILE / STRIP_TOKENS * Codec::STRIP_BYTES;

    Line *lines;
    const u8 *pages;  // This head's part of the page whose id is 0.
    u32 page_pitch;
    const u16 *sinks;

    static DEVICE u8 *staged() {
        __shared__ __align__(16) u8 bytes[STAGED ? HEADER_BYTES + TILE_BYTES : 16];
        return bytes;
    }

    DEVICE const u8 *page(u32 id) const { return pages + u64(id) * page_pitch; }
    static DEVICE u32 skipped_bytes(u32 key) { return key % PAGE_TOKENS / TILE * TILE_BYTES; }

    DEVICE void announce(u32 id, u32 key) const {
        prefetch_bytes<HEADER_BYTES + TILE_BYTES>(page(id) + skipped_bytes(key));
    }

    DEVICE void stage(u32 id, u32 key) const {
        if constexpr (STAGED)
            share_out<(HEADER_BYTES + TILE_BYTES) / 16>([&](u32 i) {
                start_copy16(staged() + 16 * i,
                             page(id) + (16 * i < HEADER_BYTES ? 0 : skipped_bytes(key)) + 16 * i);
            });
    }

    // A thread takes 32 channels of one token in each of STRIPS strips, and so reads what they
    // share of the header once.
    DEVICE void decode() const {
        constexpr int STRIPS =
                          SLICES > 1 && TILE * HEAD_DIM / 32 > THREADS ? TILE / STRIP_TOKENS : 1,
                      LINES = TILE / STRIPS;
        share_out<LINES * HEAD_DIM / 32>([&](u32 i) {
            const u32 line = i % LINES, channel = i / LINES * 32;
            const u8 *strip = staged() + HEADER_BYTES + line / STRIP_TOKENS * Codec::STRIP_BYTES;
            Pair pairs[STRIPS][16];
            UNROLL for (int s = 0; s < STRIPS; ++s)
                Codec::decode(staged(), strip + s * Codec::STRIP_BYTES, line % STRIP_TOKENS,
                              channel, pairs[s]);
            UNROLL for (int s = 0; s < STRIPS; ++s)
                write_pairs(&lines[line + s * LINES][channel], pairs[s]);
        });
    }

    DEVICE void fill(u32 id, u32 key) const {
        if constexpr (STAGED) {
            decode();
        } else {
            copy_tokens<TILE>(lines, reinterpret_cast<const u16 *>(page(id) + skipped_bytes(key)));
        }
        if (key != 0) return;
        sync_copies();
        copy_tokens<SINK_TOKENS>(lines, sinks);
    }
};

// The same from the window. `path` leads to the one row of a tree, or is null for a chain.
struct WindowFeed {
    static constexpr bool STAGED = false;

    Line *lines;
    const u16 *window;
    u32 ring;
    const int *path;
    u32 start, depth;

    DEVICE const u16 *token(u32 position) const { return window + u64(position % ring) * HEAD_DIM; }
    DEVICE void announce(u32, u32 key) const { prefetch_bytes<2 * TILE * HEAD_DIM>(token(key)); }
    DEVICE void stage(u32, u32) const {}

    DEVICE void fill(u32, u32 key) const {
        if (!path || key + TILE <= start) return copy_tokens<TILE>(lines, token(key));
        UNROLL_BY(1) for (u32 i = threadIdx.x; i < TILE * PIECES; i += THREADS) {
            const u32 line = i / PIECES, channel = i % PIECES * 8, below = key + line - start;
            start_copy16(&lines[line][channel],
                         token(below <= depth ? start + path[below] : key + line) + channel);
        }
    }
};
