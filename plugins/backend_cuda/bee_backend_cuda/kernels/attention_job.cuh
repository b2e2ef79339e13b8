// What the two attention kernels share: their parameters, and each block's share of the work.
//
// Work    A block takes one KV head, one split of the keys, and up to 16 * QUERY_BLOCKS queries:
//         every query head of the group, for each row of a query tile.
// Splits  Far splits read pages and near splits read the window. Tile t of the sequence, of TILE
//         keys, belongs to split t % modulus, which balances the splits at any length.
// Bits    A query meets the same tiles in the same order in any batch.
// Trees   A near query tile of a tree has a single row, so that it can gather that row's ancestors.
#pragma once

#include "codecs.cuh"

constexpr int THREADS = 32 * WARPS;

// Call `work` with each number below COUNT, shared out among the block.
template <int COUNT, class Work>
DEVICE void share_out(Work work) {
    UNROLL for (int first = 0; first < COUNT; first += THREADS)
        if (first + THREADS <= COUNT || first + threadIdx.x < COUNT) work(first + threadIdx.x);
}

template <int BYTES>
DEVICE void prefetch_bytes(const void *source) {
    share_out<(BYTES + 127) / 128>(
        [&](u32 i) { prefetch_line(static_cast<const u8 *>(source) + 128 * i); });
}

struct Range {
    int first, stop;
};

struct Splits {
    const QueryTile *tiles;
    int tile_count;
    int modulus;
    int live;  // Splits from this one on have no keys yet, and are not launched.
};

struct Visibility {
    int tail;    // Negative without pages.
    int recent;  // How many committed keys a cache without pages keeps.
    int window;
    int causal;
};

struct Job {
    const int *lists;
    const Row *rows;
    const u16 *queries;
    Window window;
    Pages pages;
    Partials partials;
    Splits near, far;
    Visibility sees;
    int cache_group, layer;
    int group;    // Query heads to a KV head.
    float scale;  // Times log2(e).
};

DEVICE Range visible_keys(const Visibility &sees, const Row &row, bool far) {
    const int index = row.index(), oldest = max(0, index - sees.window + 1);
    const int stop = sees.causal ? index + 1 : row.start + row.count;
    if (sees.tail < 0) return {max(oldest, row.start - sees.recent), stop};
    const int paged = max(0, index - sees.tail) / PAGE_TOKENS * PAGE_TOKENS;
    return far ? Range{oldest, paged} : Range{max(oldest, paged), stop};
}

// One block's work. The far splits come first, then the near ones, each for every query tile.
struct Share {
    bool far;
    u32 head, place;          // `place` is the split's among a query's partials.
    u32 first_row, queries;   // Query i is head i % group of the group, in row i / group.
    u32 first, stop, stride;  // Of its keys.
    Range common;             // The keys that every query sees.

    DEVICE Share(const Job &job) : head(blockIdx.x % KV_HEADS) {
        const u32 far_blocks = job.far.tile_count * job.far.live;
        far = blockIdx.x / KV_HEADS < far_blocks;
        const Splits &splits = far ? job.far : job.near;
        const u32 block = blockIdx.x / KV_HEADS - (far ? 0 : far_blocks), modulus = splits.modulus;
        const u32 split = block / splits.tile_count;
        const QueryTile tile = splits.tiles[block % splits.tile_count];
        place = split + (far ? job.near.live : 0);
        first_row = tile.first_row, queries = tile.rows * job.group, stride = modulus * TILE;
        first = 0x7fffffff, stop = 0, common = {0, 0x7fffffff};
        for (int i = lane_id(); i < tile.rows; i += 32) {
            const Range range = visible_keys(job.sees, job.rows[first_row + i], far);
            first = min(first, u32(range.first)), stop = max(stop, u32(range.stop));
            common = {max(common.first, range.first), min(common.stop, range.stop)};
        }
        common.first = __reduce_max_sync(WARP, u32(common.first));
        common.stop = __reduce_min_sync(WARP, u32(common.stop));
        first = __reduce_min_sync(WARP, first) / TILE, stop = __reduce_max_sync(WARP, stop);
        first = (first + (split + modulus - first % modulus) % modulus) * TILE;
    }

    DEVICE u32 row(const Job &job, u32 query) const {
        return first_row + min(query, queries - 1) / job.group;
    }

    // Counting every head of every row.
    DEVICE u32 number(const Job &job, u32 query) const {
        return (row(job, query) * KV_HEADS + head) * job.group + query % job.group;
    }

    DEVICE u32 partial(const Job &job, u32 number) const {
        const u32 skipped = job.partials.first_row * KV_HEADS * job.group;
        return (number - skipped) * job.partials.splits + place;
    }

    DEVICE const u16 *window(const Job &job, Side side) const {
        return job.window.head(job.rows[first_row].slot, job.layer, side, head);
    }

    // This head's part of the page whose id is 0.
    DEVICE const u8 *pages(const Job &job) const {
        // The shuffle stops the compiler from working this out again for every tile.
        const u64 offset = job.pages.page(job.layer, 0, KEYS, head) - job.pages.data;
        return job.pages.data + __shfl_sync(WARP, offset, 0);
    }

    DEVICE const int *page_ids(const Job &job) const {
        const Row &row = job.rows[first_row];
        return job.lists + row.pages + job.cache_group * row.page_count;
    }

    // To the one row of a tree; null for a chain.
    DEVICE const int *path(const Job &job) const {
        const int path = job.rows[first_row].path;
        return path == CHAIN || !job.sees.causal ? nullptr : job.lists + path;
    }
};
