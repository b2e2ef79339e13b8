// How attention_codes.cu gets 128 keys or values into a warp's registers, as float16 pairs.
//
// Keys    A sum over channels may take them in any order. So each lane of a quad holds whichever 32
//         of 128 channels its feed reads best, and the queries are put in the same order.
// Values  Their sum runs over tokens, so a warp's 32 channels are transposed through `Lines`.
// Timing  `announce` warms the L2 cache, and may run before the kernel waits. What `stage` copies
//         has landed after the next `sync_copies`.
#pragma once

#include "attention_job.cuh"

constexpr int STRIPS = PAGE_TOKENS / STRIP_TOKENS;
constexpr int KEY_EIGHTS = PAGE_TOKENS / 8 / WARPS, SPANS = HEAD_DIM / 128;

template <class Codec>
constexpr int PAGE_BYTES = Codec::HEADER_BYTES + STRIPS * Codec::STRIP_BYTES;

// Lane 4g + t has token g of each of its warp's eights.
using Keys = Pair[SPANS][KEY_EIGHTS][16];
using Values = Pair[STRIPS][16];
using Lines = u16[STRIP_TOKENS][32 + 8];  // The 8 put eight lines on distinct banks.

DEVICE u32 key_token(int eight) { return 8 * (KEY_EIGHTS * warp_id() + eight) + lane_id() / 4; }

// The keys that a block has come to.
struct Place {
    u32 first, id;  // `id` is the page's, if the feed reads pages.
};

// The keys, or the values, of one head of one sequence.
struct HeadPages {
    const u8 *pages;  // This head's part of the page whose id is 0.
    u32 page_pitch;
    const u16 *sinks;

    DEVICE const u8 *page(Place place) const { return pages + u64(place.id) * page_pitch; }

    // Of float16 pages.
    DEVICE const u16 *token(Place place, u32 number) const {
        const u16 *tokens = reinterpret_cast<const u16 *>(page(place));
        return (place.first + number < SINK_TOKENS ? sinks : tokens) + number * HEAD_DIM;
    }
};

// `path` leads to the one row of a tree, or is null for a chain.
struct HeadWindow {
    const u16 *window;
    u32 ring;
    const int *path;
    u32 start, depth;

    DEVICE const u16 *page(Place place) const { return window + place.first % ring * HEAD_DIM; }

    // A tree's row is stored further on than its position, but by less than a ring.
    DEVICE const u16 *token(Place place, u32 number) const {
        const u32 below = place.first + number - start;
        const u32 further = path && below <= depth ? path[below] - below : 0;
        const u32 at = place.first % ring + number + further;
        return window + (at < ring ? at : at - ring) * HEAD_DIM;
    }
};

// Encoded pages, whose bytes pass through shared memory.
template <class Codec>
struct CodeFeed {
    static constexpr bool STAGED = true;

    HeadPages head;
    u8 *staged;

    // The first channel of one of this lane's pieces of eight.
    static DEVICE u32 key_channel(u32 piece) {
        return piece / 4 * 128 + lane_id() % 4 * 32 + piece % 4 * 8;
    }

    DEVICE void announce(Place place) const { prefetch_bytes<PAGE_BYTES<Codec>>(head.page(place)); }

    DEVICE void stage(Place place) const {
        share_out<PAGE_BYTES<Codec> / 16>(
            [&](u32 i) { start_copy16(staged + 16 * i, head.page(place) + 16 * i); });
    }

    DEVICE void load(Place place, Keys &keys) const {
        UNROLL for (int span = 0; span < SPANS; ++span)
            UNROLL for (int n = 0; n < KEY_EIGHTS; ++n)
                decode(key_token(n), key_channel(4 * span), keys[span][n]);
        UNROLL for (int span = 0; span < SPANS; ++span)
            mend_sink(place.first + key_token(0), key_channel(4 * span), keys[span][0]);
    }

    DEVICE void load(Place place, Values &values) const {
        UNROLL for (int strip = 0; strip < STRIPS; ++strip)
            decode(STRIP_TOKENS * strip + lane_id(), 32 * warp_id(), values[strip]);
        mend_sink(place.first + lane_id(), 32 * warp_id(), values[0]);
    }

    static DEVICE void lay_out(const Pair (&strip)[16], Lines &lines) {
        write_pairs(lines[lane_id()], strip);
    }

    DEVICE void decode(u32 token, u32 channel, Pair (&out)[16]) const {
        const u8 *strip = staged + Codec::HEADER_BYTES + token / STRIP_TOKENS * Codec::STRIP_BYTES;
        Codec::decode(staged, strip, token % STRIP_TOKENS, channel, out);
    }

    DEVICE void mend_sink(u32 position, u32 channel, Pair (&out)[16]) const {
        const u16 *sink = head.sinks + position * HEAD_DIM + channel;
        if (position < SINK_TOKENS) read_pairs(reinterpret_cast<const u8 *>(sink), out);
    }
};

// Float16 pages or the window, of which a quad reads 64 consecutive bytes at a time.
template <class Head>
struct HalfFeed {
    static constexpr bool STAGED = false;

    Head head;

    static DEVICE u32 key_channel(u32 piece) { return piece * 32 + lane_id() % 4 * 8; }

    DEVICE void announce(Place place) const {
        prefetch_bytes<2 * PAGE_TOKENS * HEAD_DIM>(head.page(place));
    }

    DEVICE void stage(Place) const {}

    DEVICE void load(Place place, Keys &keys) const {
        UNROLL for (int n = 0; n < KEY_EIGHTS; ++n) {
            const u16 *channels = head.token(place, key_token(n));
            UNROLL for (int i = 0; i < 4 * SPANS; ++i)
                read_eight(channels + key_channel(i), keys[i / 4][n] + i % 4 * 4);
        }
    }

    DEVICE void load(Place place, Values &values) const {
        UNROLL for (int i = 0; i < 4 * STRIPS; ++i)
            read_eight(head.token(place, 8 * i + lane_id() / 4) + key_channel(warp_id()),
                       values[i / 4] + i % 4 * 4);
    }

    static DEVICE void lay_out(const Pair (&strip)[16], Lines &lines) {
        UNROLL for (int i = 0; i < 16; i += 4)
            write(&lines[2 * i + lane_id() / 4][key_channel(0)],
                  make_uint4(strip[i], strip[i + 1], strip[i + 2], strip[i + 3]));
    }

    static DEVICE void read_eight(const u16 *channels, Pair *out) {
        const uint4 four = read<uint4>(channels);
        out[0] = four.x, out[1] = four.y, out[2] = four.z, out[3] = four.w;
    }
};

template <class Codec>
DEVICE auto page_feed(HeadPages head, u8 *staged) {
    if constexpr (Codec::PLAIN)
        return HalfFeed<HeadPages>{head};
    else
        return CodeFeed<Codec>{head, staged};
}
