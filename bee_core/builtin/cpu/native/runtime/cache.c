#include "cache.h"

#include <string.h>

// Where a token's first channel lies in a block. A key's channels are BEE_KEY_GROUP apart.
static size_t token_offset(int token, bee_side side, size_t head_dim) {
    const int within = side == BEE_KEYS ? token % BEE_KEY_GROUP : 0;
    return (token - within) * head_dim + within;
}

void bee_cache_put(const bee_lane *lane, int index, bee_side side, const uint16_t *halves) {
    const size_t head_dim = lane->cache->head_dim, bytes = head_dim * sizeof(uint16_t);
    uint16_t *to = bee_window(lane, index / BEE_PAGE, side);
    to += token_offset(index % BEE_PAGE, side, head_dim);
    if (side == BEE_KEYS) {
        for (size_t i = 0; i < head_dim; i++) to[i * BEE_KEY_GROUP] = halves[i];
    } else {
        memcpy(to, halves, bytes);
    }
    if (lane->cache->paged && index < BEE_SINKS) {
        memcpy(bee_sinks(lane, side) + index * head_dim, halves, bytes);
    }
}

static void get(const bee_lane *lane, int index, bee_side side, uint16_t *halves) {
    const size_t head_dim = lane->cache->head_dim, stride = side == BEE_KEYS ? BEE_KEY_GROUP : 1;
    const uint16_t *from = bee_window(lane, index / BEE_PAGE, side);
    from += token_offset(index % BEE_PAGE, side, head_dim);
    for (size_t i = 0; i < head_dim; i++) halves[i] = from[i * stride];
}

static uint16_t *take_block(const bee_cache *cache, bee_arena *local) {
    return bee_take(local, BEE_PAGE * cache->head_dim, sizeof(uint16_t));
}

void bee_cache_measure_seal(const bee_cache *cache, bee_arena *local) { take_block(cache, local); }

static void untangle_keys(const uint16_t *restrict block, size_t head_dim,
                          uint16_t *restrict rows) {
    for (size_t first = 0; first < BEE_PAGE; first += BEE_KEY_GROUP) {
        const uint16_t *group = block + first * head_dim;
        for (size_t token = 0; token < BEE_KEY_GROUP; token++) {
            uint16_t *row = rows + (first + token) * head_dim;
            for (size_t i = 0; i < head_dim; i++) row[i] = group[i * BEE_KEY_GROUP + token];
        }
    }
}

static void seal_page(const bee_lane *lane, int page, bee_side side, uint16_t *rows) {
    const bee_codec *codec = &lane->cache->codecs[side];
    const int head_dim = lane->cache->head_dim;
    const uint16_t *block = bee_window(lane, page, side);
    if (!codec->encode) {
        memcpy(bee_page(lane, page, side), block, codec->page_bytes);
        return;
    }
    if (side == BEE_KEYS) untangle_keys(block, head_dim, rows);
    codec->encode(codec->context, head_dim, side == BEE_KEYS ? rows : block, page ? 0 : BEE_SINKS,
                  bee_page(lane, page, side));
}

typedef struct {
    const bee_step *step;
    bee_lane lane;
    int first_page, pages;
} seal_job;

// Items go head by head, as attention's do, so a thread seals what it has stored and will read.
static void seal_items(const void *argument, int begin, int end, int thread) {
    const seal_job *job = argument;
    bee_arena local = bee_local(job->step, thread);
    uint16_t *rows = take_block(job->lane.cache, &local);
    bee_lane lane = job->lane;
    for (int item = begin; item < end; item++) {
        lane.head = item / 2 / job->pages;
        seal_page(&lane, job->first_page + item / 2 % job->pages, item % 2, rows);
    }
}

void bee_cache_seal(const bee_cache *cache, int layer, int program_layer, const bee_step *step) {
    const int layers = cache->program_layers;
    for (int i = 0; cache->paged && i < step->batch->segment_count; i++) {
        const bee_segment *segment = &step->batch->segments[i];
        const int first = bee_parts(segment->seal_begin - program_layer, layers);
        const int pages = bee_parts(segment->seal_end - program_layer, layers) - first;
        if (pages <= 0) continue;
        const seal_job job = {step, {cache, segment, layer, 0}, first, pages};
        bee_pool_run(step->pool, seal_items, &job, 2 * pages * cache->heads, 1);
    }
}

// A path's rows ascend and none lies before its place, so no move overwrites a later one's source.
static void move_heads(const void *job, int begin, int end, int thread) {
    bee_lane lane = *(const bee_lane *)job;
    const bee_segment *segment = lane.segment;
    uint16_t halves[lane.cache->head_dim];
    for (lane.head = begin; lane.head < end; lane.head++) {
        for (int depth = 0; depth < segment->path_length; depth++) {
            for (int side = BEE_KEYS; side <= BEE_VALUES && segment->path[depth] != depth; side++) {
                get(&lane, segment->start + segment->path[depth], side, halves);
                bee_cache_put(&lane, segment->start + depth, side, halves);
            }
        }
    }
}

void bee_cache_commit(const bee_cache *cache, int layer, const bee_step *step) {
    for (int i = 0; i < step->batch->segment_count; i++) {
        const bee_segment *segment = &step->batch->segments[i];
        const int length = segment->path_length;
        if (!length || segment->path[length - 1] == length - 1) continue;
        bee_pool_run_light(step->pool, move_heads, &(bee_lane){cache, segment, layer, 0},
                           cache->heads, length * cache->head_dim * BEE_KEY_GROUP);
    }
}
