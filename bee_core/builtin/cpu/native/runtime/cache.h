// One group of a program's KV cache: sealed pages, and each slot's exact window.
//
// Pages    [page id][layer][head][keys, values]: ids that are never used are never touched. In a
//          sliding group the ids are not the segment's: each slot has a ring of them.
// Window   [slot][layer][head][block][keys, values], a ring: cache index i lives in block
//          i / BEE_PAGE % blocks. Row r of a segment is stored at index start + r, even in a tree,
//          so a chain is already in place when it commits.
// Sinks    [slot][layer][head][keys, values][token][channel]: a copy of the first tokens.
// Caller   Zeroes all three, so that a masked token is always finite, and leaves 64 readable
//          bytes after each.
#ifndef BEE_CACHE_H
#define BEE_CACHE_H

#include "plan.h"

enum { BEE_SINKS = 4 };

typedef enum { BEE_KEYS, BEE_VALUES } bee_side;

// A page format. See codec_abi.py. Without `encode`, a page is a copy of the window's block.
typedef struct {
    size_t page_bytes;
    const void *context;
    void (*encode)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*decode)(const void *, int, const uint8_t *, float *);
    void (*prepare)(const void *, int, const float *, void *);
    void (*score)(const void *, int, const uint8_t *, const uint8_t *, const void *, int, float *);
    void (*accumulate)(const void *, int, const uint8_t *, const uint8_t *, const float *, int,
                       float *);
    size_t query_bytes;
    // The Hadamard basis, if `basis_size` is not 0. `signs_after` includes 1 / sqrt(size).
    int basis_size;
    const float *signs_before, *signs_after;
} bee_codec;

typedef struct {
    int layers, heads, head_dim, blocks, slots, context;
    int program_layers;  // Of all groups: the count behind a segment's `seal`.
    bool paged;
    bool in_chunks;     // A prompt passes through the window a part at a time.
    int ring;           // Each slot's pages if the group slides, or 0.
    int tail;           // If paged.
    int recent;         // If not: how many committed tokens a row sees.
    int window_layers;  // 1 where nothing committed is ever read, so that layers can take turns.
    bee_codec codecs[2];
    uint8_t *pages;
    uint16_t *windows, *sinks;
} bee_cache;

// One KV head of one layer of one sequence.
typedef struct {
    const bee_cache *cache;
    const bee_segment *segment;
    int layer, head;
} bee_lane;

// How many pages the query at a cache index reads.
static inline int bee_paged(const bee_cache *cache, int index) {
    return cache->paged ? bee_max(index - cache->tail, 0) / BEE_PAGE : 0;
}

static inline size_t bee_lane_number(const bee_lane *lane) {
    const bee_cache *cache = lane->cache;
    const size_t layer = lane->layer % cache->window_layers;
    return ((size_t)lane->segment->slot * cache->window_layers + layer) * cache->heads + lane->head;
}

static inline uint16_t *bee_window(const bee_lane *lane, int block, bee_side side) {
    const bee_cache *cache = lane->cache;
    const size_t number = bee_lane_number(lane) * cache->blocks + block % cache->blocks;
    return cache->windows + (2 * number + side) * BEE_PAGE * cache->head_dim;
}

static inline uint16_t *bee_sinks(const bee_lane *lane, bee_side side) {
    const bee_cache *cache = lane->cache;
    return cache->sinks + (2 * bee_lane_number(lane) + side) * BEE_SINKS * cache->head_dim;
}

static inline uint8_t *bee_page(const bee_lane *lane, int page, bee_side side) {
    const bee_cache *cache = lane->cache;
    const size_t keys = cache->codecs[BEE_KEYS].page_bytes;
    const bee_segment *segment = lane->segment;
    const size_t id = cache->ring ? segment->slot * cache->ring + page % cache->ring
                                  : segment->pages[page];
    const size_t number = (id * cache->layers + lane->layer) * cache->heads + lane->head;
    return cache->pages + number * (keys + cache->codecs[BEE_VALUES].page_bytes) + side * keys;
}

// Put one token's key or value into the window.
void bee_cache_put(const bee_lane *lane, int index, bee_side side, const uint16_t *halves);

// Do one layer's part of every segment's `seal`, given its number in the group and in all.
void bee_cache_seal(const bee_cache *cache, int layer, int program_layer, const bee_step *step);
void bee_cache_measure_seal(const bee_cache *cache, bee_arena *local);

// Move the rows of every segment's `path` to their cache indices.
void bee_cache_commit(const bee_cache *cache, int layer, const bee_step *step);

#endif
