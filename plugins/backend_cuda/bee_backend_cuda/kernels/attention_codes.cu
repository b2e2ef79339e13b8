// Flash attention for compressed caches, whose codes are decoded in registers and multiplied there.
// attention.cu is bound by shared memory, through which it passes every decoded tile to every warp.
//
// Shapes  A tile is a page, a head has 128 or 256 channels, and there is a warp for each 32.
// Work    Each warp scores its share of the page's keys, and then sums 32 channels of the values,
//         both for all the block's queries. So nothing is decoded twice.
// Lanes   Lane 4g + t serves queries g and, with two HALVES, g + 8 of each block of 16.
// Softmax Weights are relative to a query's reference: its largest score when that was last looked
//         for. Only a score SLACK above it makes the warps agree on a new one.
// Timing  A page's values arrive while its keys are scored, and the next keys while it is summed.

#include "attention_feeds.cuh"

constexpr int QUERIES = 16 * QUERY_BLOCKS;
constexpr float SLACK = 14.0f;  // In powers of two: a weight must fit a float16.
constexpr Pair ONES = 0x3c003c00;

// A lane's share of a block of queries by 16 channels or keys.
struct __align__(16) Fragment {
    Pair pairs[2][2] = {};  // By eight of those, and by half.

    DEVICE void multiply(float (&sums)[4], Pair low, Pair high) const {
        mma(sums, pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1], low, high);
    }
};

template <class Codec>
constexpr int STAGED_BYTES = Codec::PLAIN ? 16 : PAGE_BYTES<Codec>;

// attention_kernels.py counts these bytes.
struct Shared {
    Fragment queries[QUERY_BLOCKS][HEAD_DIM / 16][32];
    Fragment weights[QUERY_BLOCKS][PAGE_TOKENS / 16][32];
    Range visible[QUERIES];
    u32 numbers[QUERIES];
    float references[QUERIES], fades[QUERIES];  // A fade takes older weights to a new reference.
    __align__(16) float largest[QUERIES][WARPS];
    Lines lines[WARPS];
    u8 keys[STAGED_BYTES<keys::Codec>], values[STAGED_BYTES<values::Codec>];
};

DEVICE Shared &shared() { return *reinterpret_cast<Shared *>(dynamic_shared()); }
DEVICE u32 own_query(u32 block, int half) { return 16 * block + 8 * half + lane_id() / 4; }

// Each warp takes one piece of eight channels.
template <class Feed>
DEVICE void load_queries(const u16 *queries) {
    const u32 channel = Feed::key_channel(warp_id());
    uint4 eights[QUERY_BLOCKS][HALVES];
    UNROLL for (int block = 0; block < QUERY_BLOCKS; ++block)
        UNROLL for (int half = 0; half < HALVES; ++half) {
            const u64 number = shared().numbers[own_query(block, half)];
            eights[block][half] = read<uint4>(queries + number * HEAD_DIM + channel);
        }
    UNROLL for (int block = 0; block < QUERY_BLOCKS; ++block) {
        Fragment first, second;
        UNROLL for (int half = 0; half < HALVES; ++half) {
            const uint4 eight = eights[block][half];
            first.pairs[0][half] = eight.x, first.pairs[1][half] = eight.y;
            second.pairs[0][half] = eight.z, second.pairs[1][half] = eight.w;
        }
        shared().queries[block][2 * warp_id()][lane_id()] = first;
        shared().queries[block][2 * warp_id() + 1][lane_id()] = second;
    }
}

// Of a warp's keys, for the first `blocks` blocks of queries. A lane has two keys of each eight.
struct Scores {
    float sums[QUERY_BLOCKS][KEY_EIGHTS][4] = {};
    int blocks;
    float scale;

    DEVICE Scores(const Keys &keys, int blocks, float scale) : blocks(blocks), scale(scale) {
        each_block([&](int block) {
            UNROLL for (int step = 0; step < HEAD_DIM / 16; ++step) {
                const Fragment queries = shared().queries[block][step][lane_id()];
                UNROLL for (int n = 0; n < KEY_EIGHTS; ++n) {
                    const Pair *four = keys[step / 8][n] + step % 8 * 2;
                    queries.multiply(sums[block][n], four[0], four[1]);
                }
            }
        });
    }

    template <class Work>
    DEVICE void each_block(Work work) const {
        UNROLL for (int block = 0; block < QUERY_BLOCKS; ++block)
            if (block == 0 || block < blocks) work(block);
    }

    DEVICE float &at(int block, int half, int i) { return sums[block][i / 2][2 * half + i % 2]; }

    DEVICE void mask(int page_first) {
        const int first = page_first + 8 * KEY_EIGHTS * warp_id() + lane_id() % 4 * 2;
        each_block([&](int block) {
            UNROLL for (int half = 0; half < HALVES; ++half) {
                const Range visible = shared().visible[own_query(block, half)];
                UNROLL for (int i = 0; i < 2 * KEY_EIGHTS; ++i) {
                    const int key = first + i / 2 * 8 + i % 2;
                    if (key < visible.first || key >= visible.stop)
                        at(block, half, i) = -infinity();
                }
            }
        });
    }

    // Write the weights. False if this lane has one that is too large.
    DEVICE bool weigh() {
        float largest = 0.0f;
        each_block([&](int block) {
            Fragment weights[KEY_EIGHTS / 2];
            UNROLL for (int half = 0; half < HALVES; ++half) {
                const float reference = shared().references[own_query(block, half)];
                UNROLL for (int n = 0; n < KEY_EIGHTS; ++n) {
                    const float a = fmaf(at(block, half, 2 * n), scale, -reference),
                                b = fmaf(at(block, half, 2 * n + 1), scale, -reference);
                    largest = fmaxf(largest, fmaxf(a, b));
                    weights[n / 2].pairs[n % 2][half] = to_pair(fast_exp2(a), fast_exp2(b));
                }
            }
            UNROLL for (int n = 0; n < KEY_EIGHTS / 2; ++n)
                shared().weights[block][KEY_EIGHTS / 2 * warp_id() + n][lane_id()] = weights[n];
        });
        return largest <= SLACK;
    }

    DEVICE void publish_largest() {
        each_block([&](int block) {
            UNROLL for (int half = 0; half < HALVES; ++half) {
                float largest = at(block, half, 0);
                UNROLL for (int i = 1; i < 2 * KEY_EIGHTS; ++i)
                    largest = fmaxf(largest, at(block, half, i));
                largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, 1));
                largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, 2));
                if (lane_id() % 4 == 0)
                    shared().largest[own_query(block, half)][warp_id()] = largest;
            }
        });
    }

    // A query's reference changes only for a score of its own.
    DEVICE void raise_reference(u32 query) const {
        float largest = -infinity(), &reference = shared().references[query];
        UNROLL for (const float each : shared().largest[query]) largest = fmaxf(largest, each);
        const bool rises = fmaf(largest, scale, -reference) > SLACK;
        shared().fades[query] = rises ? fast_exp2(reference - largest * scale) : 1.0f;
        if (rises) reference = largest * scale;
    }
};

// A warp's 32 channels of every query's weighted sum. Each warp begins with another block of
// queries, and also adds up the weights of that block, and of each WARPS-th after it.
struct Sums {
    float out[QUERY_BLOCKS][4][4] = {}, totals[(QUERY_BLOCKS + WARPS - 1) / WARPS][4] = {};

    static DEVICE u32 block(int turn) { return u32(turn + warp_id()) % QUERY_BLOCKS; }

    DEVICE void fade() {
        UNROLL for (int turn = 0; turn < QUERY_BLOCKS; ++turn)
            UNROLL for (int i = 0; i < 2 * HALVES; ++i) {
                const float fade = shared().fades[own_query(block(turn), i / 2)];
                UNROLL for (int n = 0; n < 4; ++n) out[turn][n][i] *= fade;
                if (turn % WARPS == 0) totals[turn / WARPS][i] *= fade;
            }
    }

    template <class Feed>
    DEVICE void add(const Values &values) {
        Lines &lines = shared().lines[warp_id()];
        UNROLL for (int step = 0; step < PAGE_TOKENS / 16; ++step) {
            if (step % 2 == 0) {
                __syncwarp();
                Feed::lay_out(values[step / 2], lines);
                __syncwarp();
            }
            const u16 *line = lines[step % 2 * 16 + lane_id() % 16] + lane_id() / 16 * 8;
            const uint4 v[2] = {load_matrices_transposed(line),
                                load_matrices_transposed(line + 16)};
            UNROLL for (int turn = 0; turn < QUERY_BLOCKS; ++turn) {
                const Fragment weights = shared().weights[block(turn)][step][lane_id()];
                UNROLL for (int n = 0; n < 2; ++n) {
                    weights.multiply(out[turn][2 * n], v[n].x, v[n].y);
                    weights.multiply(out[turn][2 * n + 1], v[n].z, v[n].w);
                }
                if (turn % WARPS == 0) weights.multiply(totals[turn / WARPS], ONES, ONES);
            }
        }
    }

    DEVICE void store(const Job &job, const Share &share) const {
        UNROLL for (int turn = 0; turn < QUERY_BLOCKS; ++turn)
            UNROLL for (int half = 0; half < HALVES; ++half) {
                const u32 query = own_query(block(turn), half);
                if (query >= share.queries) continue;
                const u32 place = share.partial(job, shared().numbers[query]);
                if (turn % WARPS == 0 && lane_id() % 4 == 0)
                    job.partials.softmax[place] = {shared().references[query],
                                                   totals[turn / WARPS][2 * half]};
                float *target = job.partials.values + u64(place) * HEAD_DIM + 32 * warp_id();
                UNROLL for (int n = 0; n < 4; ++n)
                    write(target + 8 * n + lane_id() % 4 * 2,
                          make_float2(out[turn][n][2 * half], out[turn][n][2 * half + 1]));
            }
    }
};

// `ids` are the sequence's page ids, if the feeds need them. The rest of `blocks` have no queries.
template <class KeyFeed, class ValueFeed>
DEVICE void run_pages(const Job &job, const Share &share, const KeyFeed &key_feed,
                      const ValueFeed &value_feed, const int *ids, int blocks, Sums &sums) {
    const auto place_of = [&](u32 first) {
        return Place{first, ids && first < share.stop ? u32(ids[first / PAGE_TOKENS]) : 0};
    };
    Place place = place_of(share.first), next = place_of(share.first + share.stride);
    key_feed.announce(place), value_feed.announce(place);
    __syncthreads();
    await_earlier_kernels();
    Keys keys;
    key_feed.stage(place);
    if (!KeyFeed::STAGED) key_feed.load(place, keys);
    load_queries<KeyFeed>(job.queries);
    for (;;) {
        const Place later = place_of(next.first + share.stride);
        const bool begins = place.first == share.first, more = next.first < share.stop;
        sync_copies();
        value_feed.stage(place);
        if (more) key_feed.announce(next), value_feed.announce(next);

        // Values that are not staged set out as soon as there are registers for them.
        constexpr bool ROOMY = QUERY_BLOCKS == 1 && SPANS == 1;
        Values values;
        if (KeyFeed::STAGED) key_feed.load(place, keys);
        if (!ValueFeed::STAGED && ROOMY) value_feed.load(place, values);
        Scores scores(keys, blocks, job.scale);
        if (!ValueFeed::STAGED && !ROOMY) value_feed.load(place, values);
        const int first = place.first;
        if (first < share.common.first || first + TILE > share.common.stop) scores.mask(first);
        if (begins) scores.publish_largest();
        const bool weighed = !begins && scores.weigh();
        await_copies();
        const bool again = __syncthreads_or(!weighed);
        if (more) key_feed.stage(next);
        if (again) {
            if (!begins) scores.publish_largest(), __syncthreads();
            if (threadIdx.x < 8 * HALVES * blocks) scores.raise_reference(threadIdx.x);
            __syncthreads();
            if (!begins) sums.fade();
            scores.weigh();
            __syncthreads();
        }

        if (ValueFeed::STAGED) value_feed.load(place, values);
        sums.add<ValueFeed>(values);
        if (!more) return;
        place = next, next = later;
        if (!KeyFeed::STAGED) key_feed.load(place, keys);
    }
}

KERNEL void __launch_bounds__(THREADS, RESIDENT) attend(const __grid_constant__ Job job) {
    admit_next_kernel();
    const Share share(job);
    const u32 query = threadIdx.x, number = share.number(job, query);
    if (share.first >= share.stop) {
        await_earlier_kernels();
        if (query < share.queries) job.partials.softmax[share.partial(job, number)] = {NO_SCORE, 0};
        return;
    }
    if (query < QUERIES) {
        const Row &row = job.rows[share.row(job, query)];
        shared().visible[query] = visible_keys(job.sees, row, share.far);
        shared().numbers[query] = number;
        shared().references[query] = NO_SCORE, shared().fades[query] = 1.0f;
    }
    Sums sums;
    const u16 *key_window = share.window(job, KEYS), *value_window = share.window(job, VALUES);
    const u32 ring = job.window.ring;
    if (share.far) {
        const u8 *pages = share.pages(job);
        const u64 sinks = u64(ring) * HEAD_DIM;
        const u32 pitch = KV_HEADS * (job.pages.key_bytes + job.pages.value_bytes);
        const HeadPages keys{pages, pitch, key_window + sinks},
            values{pages + job.pages.key_bytes, pitch, value_window + sinks};
        run_pages(job, share, page_feed<keys::Codec>(keys, shared().keys),
                  page_feed<values::Codec>(values, shared().values), share.page_ids(job),
                  QUERY_BLOCKS, sums);
    } else {
        const u32 start = job.rows[share.first_row].start, depth = job.rows[share.first_row].depth;
        const HalfFeed<HeadWindow> keys{{key_window, ring, share.path(job), start, depth}},
            values{{value_window, ring, share.path(job), start, depth}};
        run_pages(job, share, keys, values, nullptr, (share.queries + 15) / 16, sums);
    }
    sums.store(job, share);
}
