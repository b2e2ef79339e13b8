// Sharing attention out among threads: by KV head, by tile of queries and, if need be, by span.
//
// The cache is cut into spans at fixed indices. Each has a softmax of its own, and these are merged
// in order, whether one thread computes them all or several share a lone query's long context. So
// the number of threads never shows in a result.
#include <math.h>
#include <string.h>

#include "chunk.h"

enum {
    MAX_SPLIT_QUERIES = 256,  // With more there are enough tiles to go round.
    TASKS_PER_THREAD = 8,
    FEWEST_QUERIES = 4,  // In a tile that is cut short only to be shared out.
};

// Spans are 4 blocks long at first, then an eighth of their depth, so that there are never many.
static int span_end(int block) {
    int length = 4;
    while (length * 16 <= block) length *= 2;
    return (block / length + 1) * length;
}

static int spans_before(int index) {
    int spans = 0;
    for (int block = 0; block * BEE_PAGE < index; block = span_end(block)) spans++;
    return spans;
}

typedef struct {
    bee_tile tile;
    bee_partial whole, part;
} workspace;

static bee_partial take_partial(bee_arena *arena, size_t queries, int head_dim) {
    bee_softmax *softmax = bee_take(arena, queries, sizeof(bee_softmax));
    return (bee_partial){softmax, bee_take(arena, queries * head_dim, sizeof(float))};
}

void bee_lay_out_spans(bee_chunk *c, bee_arena *shared) {
    const bee_cache *cache = c->op->cache;
    const size_t tiles = c->head_queries / FEWEST_QUERIES + cache->slots;
    const size_t queries = bee_min(c->head_queries * cache->heads, MAX_SPLIT_QUERIES);
    c->tiles = bee_take(shared, tiles, sizeof(bee_tile_range));
    c->parts = take_partial(shared, queries * spans_before(cache->context), c->head_dim);
}

static void take_workspace(workspace *w, int head_dim, bee_arena *local) {
    w->tile.scores = bee_take(local, BEE_TILE_QUERIES * BEE_PAGE, sizeof(float));
    w->tile.spare = bee_take(local, BEE_TILE_QUERIES * BEE_PAGE, sizeof(float));
    w->tile.rows = bee_take(local, BEE_PAGE * head_dim, sizeof(float));
    w->whole = take_partial(local, BEE_TILE_QUERIES, head_dim);
    w->part = take_partial(local, BEE_TILE_QUERIES, head_dim);
}

void bee_measure_spans(const bee_chunk *c, bee_arena *local) {
    take_workspace(&(workspace){0}, c->head_dim, local);
}

static bee_view view_of(const bee_chunk *c, const bee_segment *segment, int row) {
    const bee_attention *op = c->op;
    const int depth = segment->parents ? c->step->batch->depths[segment->first_row + row] : row;
    const int index = segment->start + depth;
    int begin = op->cache->paged ? 0 : bee_max(segment->start - op->cache->recent, 0);
    if (op->window) begin = bee_max(begin, index - op->window + 1);
    const int end = op->causal ? index + 1 : segment->start + segment->count;
    return (bee_view){row, begin, end, bee_paged(op->cache, index)};
}

static void describe_tile(const bee_chunk *c, const bee_tile_range *range, int head,
                          bee_tile *tile) {
    const bee_attention *op = c->op;
    const bee_segment *segment = range->segment;
    const bee_codec *codec = &op->cache->codecs[BEE_KEYS];
    const size_t number = head * c->head_queries + range->first;
    tile->floats = c->step->floats;
    tile->lane = (bee_lane){op->cache, segment, op->layer, head};
    tile->count = range->count;
    tile->queries = c->queries + number * c->head_dim;
    tile->prepared = tile->queries;
    if (codec->prepare) tile->prepared = c->prepared + number * codec->query_bytes;
    tile->depths = c->step->batch->depths + segment->first_row;
    tile->causal = op->causal;
    for (int q = 0; q < range->count; q++) {
        const int row = c->first_row + (range->first + q) / op->group;
        const bee_view view = tile->views[q] = view_of(c, segment, row - segment->first_row);
        const bee_view any = q ? tile->any : view, all = q ? tile->all : view;
        tile->any = (bee_view){0, bee_min(any.begin, view.begin), bee_max(any.end, view.end),
                               bee_max(any.paged, view.paged)};
        tile->all = (bee_view){0, bee_max(all.begin, view.begin), bee_min(all.end, view.end),
                               bee_min(all.paged, view.paged)};
    }
}

static void attend_span(const bee_chunk *c, const bee_tile *tile, int block, bee_partial partial) {
    for (int q = 0; q < tile->count; q++) partial.softmax[q] = BEE_EMPTY_SOFTMAX;
    memset(partial.sums, 0, tile->count * c->head_dim * sizeof(float));
    bee_attend(tile, block, span_end(block), partial);
}

static void merge(const bee_chunk *c, int count, bee_partial whole, bee_partial part) {
    for (int q = 0; q < count; q++) {
        bee_softmax *old = &whole.softmax[q], new = part.softmax[q];
        float *sums = whole.sums + q * c->head_dim;
        const float *added = part.sums + q * c->head_dim;
        const float shrink = exp2f(-fabsf(new.peak - old->peak));
        if (new.peak > old->peak) {
            *old = (bee_softmax){new.peak, old->total * shrink + new.total};
            c->step->floats->scale_add(sums, shrink, added, sums, c->head_dim);
        } else {
            old->total += new.total * shrink;
            c->step->floats->scale_add(added, shrink, sums, sums, c->head_dim);
        }
    }
}

static void attend_tiles(const void *job, int begin, int end, int thread) {
    const bee_chunk *c = job;
    workspace w;
    bee_arena local = bee_local(c->step, thread);
    take_workspace(&w, c->head_dim, &local);
    for (int item = begin; item < end; item++) {
        const bee_tile_range *range = &c->tiles[item % c->tile_count];
        describe_tile(c, range, item / c->tile_count, &w.tile);
        int block = w.tile.any.begin / BEE_PAGE;
        attend_span(c, &w.tile, block, w.whole);
        while ((block = span_end(block)) * BEE_PAGE < w.tile.any.end) {
            attend_span(c, &w.tile, block, w.part);
            merge(c, range->count, w.whole, w.part);
        }
        bee_finish_queries(c, range, w.tile.lane.head, w.whole);
    }
}

static bee_partial shared_part(const bee_chunk *c, int span, int head,
                               const bee_tile_range *range) {
    const size_t number = (span * c->op->cache->heads + head) * c->head_queries + range->first;
    return (bee_partial){c->parts.softmax + number, c->parts.sums + number * c->head_dim};
}

static void attend_spans(const void *job, int begin, int end, int thread) {
    const bee_chunk *c = job;
    workspace w;
    bee_arena local = bee_local(c->step, thread);
    take_workspace(&w, c->head_dim, &local);
    for (int item = begin; item < end; item++) {
        const int span = item % c->spans, head = item / c->spans / c->tile_count;
        const bee_tile_range *range = &c->tiles[item / c->spans % c->tile_count];
        int block = 0;
        for (int earlier = 0; earlier < span; earlier++) block = span_end(block);
        describe_tile(c, range, head, &w.tile);
        attend_span(c, &w.tile, block, shared_part(c, span, head, range));
    }
}

static void merge_spans(const void *job, int begin, int end, int thread) {
    const bee_chunk *c = job;
    for (int item = begin; item < end; item++) {
        const int head = item / c->tile_count;
        const bee_tile_range *range = &c->tiles[item % c->tile_count];
        const bee_partial whole = shared_part(c, 0, head, range);
        for (int span = 1; span < c->spans; span++) {
            merge(c, range->count, whole, shared_part(c, span, head, range));
        }
        bee_finish_queries(c, range, head, whole);
    }
}

// Three heads would keep one of two threads idle half the time, but six tiles do not.
static int tile_queries(const bee_chunk *c, int queries) {
    const int heads = c->op->cache->heads, threads = bee_pool_threads(c->step->pool);
    const bool plenty = heads * c->spans * c->step->batch->segment_count >= 4 * threads;
    if (plenty || queries > BEE_TILE_QUERIES) return BEE_TILE_QUERIES;
    int tiles = 1;
    while (heads * tiles % threads && queries / (tiles + 1) >= FEWEST_QUERIES) tiles++;
    return bee_parts(queries, tiles);
}

static void cut_tiles(bee_chunk *c) {
    const bee_segment *segments = c->step->batch->segments;
    const bee_segment *last = segments + c->step->batch->segment_count - 1;
    int deepest = 0;
    for (const bee_segment *s = segments; s <= last; s++) {
        deepest = bee_max(deepest, s->start + s->count);
    }
    c->spans = spans_before(deepest);
    for (const bee_segment *s = segments; s <= last; s++) {
        const int first = (s->first_row - c->first_row) * c->op->group;
        const int end = first + s->count * c->op->group, size = tile_queries(c, end - first);
        for (int at = first; at < end; at += size) {
            c->tiles[c->tile_count++] = (bee_tile_range){s, at, bee_min(end - at, size)};
        }
    }
}

void bee_attend_chunk(bee_chunk *c) {
    const bee_cache *cache = c->op->cache;
    bee_pool *pool = c->step->pool;
    cut_tiles(c);
    const int tasks = c->tile_count * cache->heads, threads = bee_pool_threads(pool);
    const bool scarce = threads > 1 && tasks < TASKS_PER_THREAD * threads;
    const bool has_room = c->head_queries * cache->heads <= MAX_SPLIT_QUERIES &&
                          c->spans <= spans_before(cache->context);
    if (scarce && has_room && c->spans > 1) {
        bee_pool_run(pool, attend_spans, c, tasks * c->spans, 1);
        bee_pool_run_light(pool, merge_spans, c, tasks, c->spans * c->tiles->count * c->head_dim);
    } else {
        bee_pool_run(pool, attend_tiles, c, tasks, 1);
    }
}
