// Flash attention through float16 tiles in shared memory: for any head size and any cache types.
//
// Work    Each warp takes 16 queries, or a slice of their work. All of them share each tile of
//         keys, which is copied or decoded into shared memory once.
// Timing  Values are decoded while keys are multiplied, and the next keys while the values are.
//         Where shared memory is short, keys and values take turns in ONE_TILE of lines instead.

#include "attention_sums.cuh"

constexpr int VALUE_LINES = ONE_TILE ? 0 : TILE;  // Where they begin.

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
    const u16 *key_window = share.window(job, KEYS), *value_window = share.window(job, VALUES);
    if (share.far) {
        const u8 *pages = share.pages(job);
        const u32 pitch = KV_HEADS * (job.pages.key_bytes + job.pages.value_bytes);
        const u64 sinks = u64(ring) * HEAD_DIM;
        const PageFeed<keys::Codec, KEYS> keys{lines, pages, pitch, key_window + sinks};
        const PageFeed<values::Codec, VALUES> values{
            lines + VALUE_LINES, pages + job.pages.key_bytes, pitch, value_window + sinks};
        run_tiles(job, share, keys, values, share.page_ids(job), sums);
    } else {
        const int *path = share.path(job);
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
    UNROLL for (int half = 0; half < 2; ++half)
        sums.store(job.partials, half, share.partial(job, share.number(job, query + 8 * half)));
}
