// One layer of a cache group. The host supplies HEAD_DIM, a multiple of 8.
//
// Window  half [slot][keys, values][KV head][places][HEAD_DIM]. The first 4 places hold the first
//         4 tokens, and the others are a ring. Row r of a segment is stored as token start + r,
//         even in a tree; committing moves the accepted rows. Every value is finite.
// Pages   [page id][KV head], each a page of keys and then a page of values.

#include "common.h"
#include "tables.h"

#define PAGE_TOKENS 128
#define SINK_TOKENS 4

// The first arguments of every kernel that uses the cache.
struct Cache {
    uint kv_heads;
    uint places;
    uint key_bytes;
    uint value_bytes;
};

inline ulong window_head(constant Cache& cache, int slot, uint side, uint head) {
    return ((ulong(slot) * 2 + side) * cache.kv_heads + head) * cache.places * HEAD_DIM;
}

inline uint window_token(constant Cache& cache, int token) {
    uint at = uint(token), ring = cache.places - SINK_TOKENS;
    return (at < SINK_TOKENS ? at : SINK_TOKENS + (at - SINK_TOKENS) % ring) * HEAD_DIM;
}

inline ulong page_offset(constant Cache& cache, int id, uint head) {
    return (ulong(id) * cache.kv_heads + head) * (cache.key_bytes + cache.value_bytes);
}

// The first arguments of the kernels that split attention and join it again.
struct Splitting {
    Cache cache;
    uint group;     // Query heads for each KV head.
    uint capacity;  // Of the sums, in queries.
    uint splits;    // The last takes all the keys that remain.
    uint by_page;
    int span;  // Of the sliding window.
    uint causal;
};

// Decoding cuts the keys into splits that run side by side. They begin at fixed cache indices, so
// that no batch changes a row's sums: 8 of one page each, then 8 of two pages, 8 of four...
// A short sliding window would lie within one of those, so it is split `by_page`, from the first
// page that a segment with `start` committed tokens sees.
inline int split_start(constant Splitting& args, int start, uint split) {
    if (args.by_page == 0) return int((((8 + split % 8) << (split / 8)) - 8) * PAGE_TOKENS);
    return (max(start - args.span + 1, 0) / PAGE_TOKENS + int(split)) * PAGE_TOKENS;
}

// Attention's sums are kept by split, KV head and query. A segment's queries are numbered row by
// row, and followed by a gap, because a tile is stored whole.
#define QUERY_GAP 32

inline ulong sums_index(uint split_and_head, uint capacity, uint segment, uint query) {
    return ulong(split_and_head) * capacity + segment * QUERY_GAP + query;
}
