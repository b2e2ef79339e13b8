// Flash attention over sealed pages and the exact window, for decoding, verifying and prefill.
//
// Work    A block takes one KV head, one split of the keys, and up to 16 * QUERY_BLOCKS queries:
//         every query head of the group, for each row of a query tile. They share each tile of
//         keys, which is copied or decoded into shared memory once.
// Splits  Far splits read pages and near splits read the window. Tile t of the sequence belongs to
//         split t % modulus, which balances the splits at any length.
// Bits    A query meets the same tiles in the same order in any batch.
// Trees   A near query tile of a tree has a single row, so that it can gather that row's ancestors.
// Timing  Values are decoded while keys are multiplied, and the next keys while the values are.
//         Where shared memory is short, keys and values take turns in ONE_TILE of lines instead.

#include "attention_sums.cuh"

constexpr int VALUE_LINES = ONE_TILE ? 0 : TILE;  // Where they begin.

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

// One block's work. The near splits come first, then the far ones, each for every query tile.
struct Share {
    bool far;
    u32 head, place;          // `place` is the split's among a query's partials.
    u32 first_row, queries;   // Query i is head i % group of the group, in row i / group.
    u32 first, stop, stride;  // Of its keys.

    DEVICE Share(const Job &job) : head(blockIdx.x % KV_HEADS) {
        const u32 near_blocks = job.near.tile_count * job.near.live;
        far = blockIdx.x / KV_HEADS >= near_blocks;
        const Splits &splits = far ? job.far : job.near;
        const u32 block = blockIdx.x / KV_HEADS - (far ? near_blocks : 0), modulus = splits.modulus;
        const u32 split = block / splits.tile_count;
        const QueryTile tile = splits.tiles[block % splits.tile_count];
        place = split + (far ? job.near.live : 0);
        first_row = tile.first_row, queries = tile.rows * job.group, stride = modulus * TILE;
        first = 0x7fffffff, stop = 0;
        for (int i = lane_id(); i < tile.rows; i += 32) {
            const Range range = visible_keys(job.sees, job.rows[first_row + i], far);
            first = min(first, u32(range.first)), stop = max(stop, u32(range.stop));
        }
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
};

// `ids` are the sequence's page ids, if the feeds need them.
template <class Keys, class Values>
DEVICE void run_tiles(const Job &job, const Share &share, const Keys &keys, const Values &values,
                      const int *ids, Sums &sums) {
    Line *queries = values.lines + TILE;
    const auto id_of = [&](u32 key) {
        return ids && key < share.stop ? ids[key / PAGE_TOKENS] : 0;
    };
    u32 key = share.first, id = id_of(key), next_id = id_of(key + share.stride);
    keys.announce(id, key), values.announce(id, key);
    await_earlier_kernels();
    for (u32 i = threadIdx.x; i < share.queries * PIECES; i += THREADS) {
        const u16 *query = job.queries + u64(share.number(job, i / PIECES)) * HEAD_DIM;
        start_copy16(&queries[i / PIECES][i % PIECES * 8], query + i % PIECES * 8);
    }
    keys.stage(id, key), values.stage(id, key);
    if (Keys::STAGED) sync_copies();
    keys.fill(id, key);
    sync_copies();
    if (sums.count > 0) sums.begin(queries);
    for (;;) {
        const u32 next = key + share.stride, later_id = id_of(next + share.stride);
        const bool more = next < share.stop;
        if (more) keys.stage(next_id, next);
        if (!ONE_TILE) values.fill(id, key);
        if (sums.count > 0) sums.score(keys.lines);
        if (ONE_TILE) sync_copies(), values.fill(id, key);
        sync_copies();
        if (more) values.stage(next_id, next);
        if (more && !ONE_TILE) keys.fill(next_id, next);
        if (sums.count > 0) sums.gather(values.lines, key, job.scale);
        if (!more) return;
        if (ONE_TILE) __syncthreads(), keys.fill(next_id, next);
        sync_copies();
        key = next, id = next_id, next_id = later_id;
    }
}

DEVICE void run_share(const Job &job, const Share &share, Sums &sums) {
    Line *lines = reinterpret_cast<Line *>(dynamic_shared());  // Keys, values, queries.
    if (CHANNELS > HEAD_DIM)
        for (int line = threadIdx.x; line < VALUE_LINES + TILE + share.queries; line += THREADS)
            for (int c = HEAD_DIM; c < CHANNELS; c += 8)
                write(&lines[line][c], make_uint4(0, 0, 0, 0));
    const Row &row = job.rows[share.first_row];
    const u32 ring = job.window.ring;
    const u16 *key_window = job.window.head(row.slot, job.layer, KEYS, share.head);
    const u16 *value_window = job.window.head(row.slot, job.layer, VALUES, share.head);
    if (share.far) {
        // The shuffle stops the compiler from working this out again for every tile.
        const u64 offset = job.pages.page(job.layer, 0, KEYS, share.head) - job.pages.data;
        const u8 *pages = job.pages.data + __shfl_sync(WARP, offset, 0);
        const u32 pitch = KV_HEADS * (job.pages.key_bytes + job.pages.value_bytes);
        const u64 sinks = u64(ring) * HEAD_DIM;
        const PageFeed<keys::Codec, KEYS> keys{lines, pages, pitch, key_window + sinks};
        const PageFeed<values::Codec, VALUES> values{
            lines + VALUE_LINES, pages + job.pages.key_bytes, pitch, value_window + sinks};
        const int *ids = job.lists + row.pages + job.cache_group * row.page_count;
        run_tiles(job, share, keys, values, ids, sums);
    } else {
        const int *path = row.path == CHAIN || !job.sees.causal ? nullptr : job.lists + row.path;
        const u32 start = row.start, depth = row.depth;
        const WindowFeed keys{lines, key_window, ring, path, start, depth};
        const WindowFeed values{lines + VALUE_LINES, value_window, ring, path, start, depth};
        run_tiles(job, share, keys, values, nullptr, sums);
    }
}

KERNEL void __launch_bounds__(THREADS, RESIDENT) attend(const __grid_constant__ Job job) {
    admit_next_kernel();
    const Share share(job);
    Sums sums;
    sums.block = warp_id() / SLICES, sums.slice = warp_id() % SLICES;
    sums.count = min(int(share.queries) - 16 * sums.block, 16);
    const u32 query = 16 * sums.block + lane_id() / 4;
    UNROLL for (int half = 0; half < 2; ++half)
        sums.visible[half] =
            visible_keys(job.sees, job.rows[share.row(job, query + 8 * half)], share.far);

    if (share.first < share.stop)
        run_share(job, share, sums);
    else
        await_earlier_kernels();
    const u32 skipped = job.partials.first_row * KV_HEADS * job.group;
    UNROLL for (int half = 0; half < 2; ++half) {
        const u32 number = share.number(job, query + 8 * half) - skipped;
        sums.store(job.partials, half, number * job.partials.splits + share.place);
    }
}
