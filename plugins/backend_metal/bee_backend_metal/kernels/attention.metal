// Attention over pages and the window, for prefill, decoding and draft trees.
//
// Shape   A threadgroup takes 8 * TILES queries of one segment and one KV head, over one split of
//         the keys, 32 keys at a step. The codec expands them into threadgroup memory once for
//         all those queries, so a compressed page is the only thing read from the device. Each of
//         the 4 SIMD groups scores 8 keys, and then sums a quarter of the channels. A head
//         of more than 256 passes through threadgroup memory in slabs of 128 channels.
// Grid    (tiles of queries, KV heads, segments * splits), 128 threads.
// Bits    Steps and splits begin at fixed cache indices. Where the tile's rows disagree about a
//         step's keys (some read the page and some the window, or they have other ancestors), the
//         step is run once for each source, with the other rows masked. A masked step changes no
//         bit, since every operand is finite. So a row's sums never depend on its neighbours.
// Error   Queries, keys, values and weights are rounded to half. Sums are float.

#include "codecs.h"

#define THREADS 128
#define KEYS 32
#define QUERIES (8 * TILES)
#define SLAB (HEAD_DIM > 256 ? 128 : HEAD_DIM)
#define SLABS (HEAD_DIM / SLAB)
#define OCTETS (SLAB / 8)
#define OWN_OCTETS ((OCTETS + 3) / 4)  // Of a slab.
#define FROM_PAGE (-1)

struct Attending {
    Splitting splitting;
    int tail;    // Beyond any context, if there are no pages.
    int recent;  // Committed tokens that a segment sees.
    uint most_pages;  // Of one segment in `page_ids`.
    float scale;
};

// The first token that the query at `index` reads from the window, sinks aside.
inline int window_start(constant Attending& args, int index) {
    return max(index - args.tail, 0) / PAGE_TOKENS * PAGE_TOKENS;
}

// Where one step's keys or values come from.
struct Source {
    int first_key;
    bool from_page;
    int start;  // From this index on, keys follow `path` down to `depth`.
    int path;
    int depth;
};

inline void stage_slab(constant Cache& cache, Source source, bool values, uint slab,
                       device const uchar* page, device const half* head, device const int* lists,
                       threadgroup const float* levels, threadgroup half4* staged, uint index) {
    bool is_plain = values ? value_codec::IS_PLAIN != 0 : key_codec::IS_PLAIN != 0;
    if (values) page += cache.key_bytes;
    for (uint octet = index; octet < KEYS * OCTETS; octet += THREADS) {
        int key = source.first_key + int(octet / OCTETS);
        uint token = uint(key) % PAGE_TOKENS, channel = slab * SLAB + octet % OCTETS * 8;
        bool from_page = source.from_page && key >= SINK_TOKENS;
        if (from_page && !is_plain) {
            float4 decoded[2];
            if (values) {
                value_codec::decode(page, token, channel, levels, decoded);
            } else {
                key_codec::decode(page, token, channel, levels, decoded);
            }
            staged[2 * octet] = clamped_half4(decoded[0]);
            staged[2 * octet + 1] = clamped_half4(decoded[1]);
            continue;
        }
        if (source.path != CHAIN && key >= source.start) {
            key = source.start + lists[source.path + min(key - source.start, source.depth)];
        }
        device const half* halves = from_page ? (device const half*)page + token * HEAD_DIM
                                              : head + window_token(cache, key);
        staged[2 * octet] = ((device const half4*)(halves + channel))[0];
        staged[2 * octet + 1] = ((device const half4*)(halves + channel))[1];
    }
}

// Rescale one tile's sums of a slab, and add the step's weighted values.
inline void add_values(threadgroup const float* fading, threadgroup const half* weights,
                       threadgroup const half* values, uint simd_index,
                       thread simdgroup_float8x8* sums) {
    simdgroup_float8x8 fades;
    simdgroup_half8x8 some_weights[KEYS / 8], some_values;
    simdgroup_load(fades, fading, 8);
    UNROLL for (uint k = 0; k < KEYS / 8; k++) {
        simdgroup_load(some_weights[k], weights + 8 * k, KEYS);
    }
    UNROLL for (uint o = 0; o < OWN_OCTETS; o++) {
        uint c = (4 * o + simd_index) * 8;
        if (c >= SLAB) continue;
        simdgroup_float8x8 sum;
        simdgroup_multiply(sum, fades, sums[o]);
        UNROLL for (uint k = 0; k < KEYS / 8; k++) {
            simdgroup_load(some_values, values + 8 * k * SLAB + c, SLAB);
            simdgroup_multiply_accumulate(sum, some_weights[k], some_values, sum);
        }
        sums[o] = sum;
    }
}

kernel void attend(constant Attending& args [[buffer(0)]],
                   device const half4* queries [[buffer(1)]],
                   device const half* window [[buffer(2)]],
                   device const uchar* pages [[buffer(3)]],
                   device const Segment* segments [[buffer(4)]],
                   device const Row* rows [[buffer(5)]],
                   device const int* lists [[buffer(6)]],
                   device const int* page_ids [[buffer(7)]],
                   device float* sums [[buffer(8)]],
                   device float2* totals [[buffer(9)]],
                   uint3 place [[threadgroup_position_in_grid]],
                   uint index [[thread_index_in_threadgroup]],
                   uint simd_index [[simdgroup_index_in_threadgroup]]) {
    threadgroup half4 staged_queries[QUERIES * HEAD_DIM / 4];
    threadgroup half4 staged[KEYS * SLAB / 4];  // A step's keys, and then its values.
    threadgroup float scores[QUERIES * KEYS];
    threadgroup half weights[QUERIES * KEYS];
    threadgroup float fading[QUERIES * 8];  // A diagonal matrix for each tile, to rescale its sums.
    threadgroup float key_levels[key_codec::TABLE_FLOATS];
    threadgroup float value_levels[value_codec::TABLE_FLOATS];
    threadgroup const half* query_halves = (threadgroup const half*)staged_queries;
    threadgroup const half* staged_halves = (threadgroup const half*)staged;

    constant Splitting& cut = args.splitting;
    constant Cache& cache = cut.cache;
    uint group = cut.group, number = place.z / cut.splits, split = place.z % cut.splits;
    device const Segment* segment = segments + number;
    device const Row* own_rows = rows + segment->first_row;
    int start = segment->start, count = segment->count;
    uint first_query = place.x * QUERIES, last_query = uint(count) * group - 1;
    if (first_query > last_query) return;

    // The keys that any row of the tile sees in this split.
    int first_row = int(first_query / group);
    int last_row = int(min(first_query + QUERIES - 1, last_query) / group);
    int lowest = start + count, highest = start;
    for (int row = first_row; row <= last_row; row++) {
        lowest = min(lowest, start + own_rows[row].depth);
        highest = max(highest, start + own_rows[row].depth);
    }
    int stop = cut.causal != 0 ? highest + 1 : start + count;
    if (split_start(cut, start, split) >= stop) return;
    if (split + 1 < cut.splits) stop = min(stop, split_start(cut, start, split + 1));
    int oldest = max(start - args.recent, lowest - cut.span + 1);
    int begin = max(split_start(cut, start, split), oldest);
    bool is_tree = cut.causal != 0 && own_rows[0].path != CHAIN;

    for (uint i = index; i < QUERIES * HEAD_DIM / 4; i += THREADS) {
        uint query = min(first_query + i / (HEAD_DIM / 4), last_query);
        ulong row = ulong(segment->first_row) + query / group;
        ulong head = (row * cache.kv_heads + place.y) * group + query % group;
        staged_queries[i] = queries[head * (HEAD_DIM / 4) + i % (HEAD_DIM / 4)];
    }
    for (uint i = index; i < QUERIES * 8; i += THREADS) fading[i] = 0.0f;
    key_codec::stage_levels(key_levels, index, THREADS);
    value_codec::stage_levels(value_levels, index, THREADS);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    simdgroup_float8x8 own_sums[TILES][SLABS * OWN_OCTETS];
    UNROLL for (uint t = 0; t < TILES; t++) {
        UNROLL for (uint o = 0; o < SLABS * OWN_OCTETS; o++) {
            own_sums[t][o] = make_filled_simdgroup_matrix<float, 8>(0.0f);
        }
    }

    // For the softmax, four threads share a query and take 8 keys of a step each.
    uint my_query = index / 4;
    int my_row = int(min(first_query + my_query, last_query) / group);
    int my_index = start + own_rows[my_row].depth;
    int my_last = cut.causal != 0 ? my_index : start + count - 1;
    float my_highest = LOWEST, my_total = 0.0f;

    device const half* key_head = window + window_head(cache, segment->slot, 0, place.y);
    device const half* value_head = window + window_head(cache, segment->slot, 1, place.y);
    for (int first_key = begin / KEYS * KEYS; first_key < stop; first_key += KEYS) {
        bool by_row = is_tree && first_key + KEYS > start;
        int first_source = first_key < window_start(args, highest) ? FROM_PAGE : 0;
        int sources = by_row ? last_row - first_row + 1 : 1;
        if (first_key < window_start(args, lowest)) sources = 0;
        for (int which = first_source; which < sources; which++) {
            bool from_page = which == FROM_PAGE, one_row = by_row && !from_page;
            int row = first_row + max(which, 0);
            Source source = {first_key, from_page, start, one_row ? own_rows[row].path : CHAIN,
                             own_rows[row].depth};
            int id = from_page ? page_ids[number * args.most_pages + first_key / PAGE_TOKENS] : 0;
            device const uchar* page = pages + page_offset(cache, id, place.y);

            simdgroup_float8x8 dots[TILES];
            UNROLL for (uint t = 0; t < TILES; t++) {
                dots[t] = make_filled_simdgroup_matrix<float, 8>(0.0f);
            }
            for (uint slab = 0; slab < SLABS; slab++) {
                if (slab > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
                stage_slab(cache, source, false, slab, page, key_head, lists, key_levels, staged,
                           index);
                threadgroup_barrier(mem_flags::mem_threadgroup);

                for (uint c = 0; c < SLAB; c += 8) {
                    simdgroup_half8x8 some_keys, some_queries;
                    threadgroup const half* corner = staged_halves + simd_index * 8 * SLAB + c;
                    simdgroup_load(some_keys, corner, SLAB, ulong2(0, 0), true);
                    UNROLL for (uint t = 0; t < TILES; t++) {
                        corner = query_halves + t * 8 * HEAD_DIM + slab * SLAB + c;
                        simdgroup_load(some_queries, corner, HEAD_DIM);
                        simdgroup_multiply_accumulate(dots[t], some_queries, some_keys, dots[t]);
                    }
                }
            }
            UNROLL for (uint t = 0; t < TILES; t++) {
                simdgroup_store(dots[t], scores + t * 8 * KEYS + simd_index * 8, KEYS);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);

            stage_slab(cache, source, true, 0, page, value_head, lists, value_levels, staged,
                       index);
            if (simd_index < TILES) {
                bool is_mine = from_page == (first_key < window_start(args, my_index)) &&
                               (!one_row || row == my_row);
                float mine[8];
                float top = my_highest;
                UNROLL for (uint i = 0; i < 8; i++) {
                    int key = first_key + int(index % 4 * 8 + i);
                    bool seen = is_mine && key <= my_last && key >= start - args.recent;
                    // Without causality a tree's rows stay in the order given, at their own depth.
                    bool unordered = seen && cut.causal == 0 && key >= start;
                    int key_index = unordered ? start + own_rows[key - start].depth : key;
                    seen = seen && my_index - key_index < cut.span;
                    mine[i] = seen ? scores[8 * index + i] * args.scale : LOWEST;
                    top = max(top, mine[i]);
                }
                top = max(top, simd_shuffle_xor(top, 1));
                top = max(top, simd_shuffle_xor(top, 2));
                float fade = top == my_highest ? 1.0f : fast::exp(max(my_highest - top, -100.0f));
                my_highest = top;
                my_total *= fade;
                UNROLL for (uint i = 0; i < 8; i++) {
                    float power = fast::exp(max(mine[i] - top, -100.0f));
                    half weight = half(mine[i] > LOWEST ? power : 0.0f);
                    weights[8 * index + i] = weight;
                    my_total += float(weight);
                }
                if (index % 4 == 0) fading[my_query * 8 + my_query % 8] = fade;
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);

            UNROLL for (uint slab = 0; slab < SLABS; slab++) {
                if (slab > 0) {
                    stage_slab(cache, source, true, slab, page, value_head, lists, value_levels,
                               staged, index);
                    threadgroup_barrier(mem_flags::mem_threadgroup);
                }
                UNROLL for (uint t = 0; t < TILES; t++) {
                    add_values(fading + t * 64, weights + t * 8 * KEYS, staged_halves, simd_index,
                               own_sums[t] + slab * OWN_OCTETS);
                }
                threadgroup_barrier(mem_flags::mem_threadgroup);
            }
        }
    }

    ulong first = sums_index(split * cache.kv_heads + place.y, cut.capacity, number,
                             uint(segment->first_row) * group + first_query);
    UNROLL for (uint t = 0; t < TILES; t++) {
        UNROLL for (uint o = 0; o < SLABS * OWN_OCTETS; o++) {
            uint c = (4 * o + simd_index) * 8;
            if (c >= HEAD_DIM) continue;
            simdgroup_store(own_sums[t][o], sums + (first + 8 * t) * HEAD_DIM + c, HEAD_DIM);
        }
    }
    if (simd_index < TILES) {
        float total = sum_of_four_lanes(my_total);
        if (index % 4 == 0) totals[first + my_query] = float2(my_highest, total);
    }
}
