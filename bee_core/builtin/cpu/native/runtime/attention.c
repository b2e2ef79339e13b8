// An attention layer: store the batch's keys and values, seal pages, then attend tile by tile.
//
// Spans   The cache is cut into spans at fixed indices. Each has a softmax of its own, and these
//         are merged in order, whether one thread computes them all or several threads share a
//         lone query's long context. So the number of threads never shows in a result.
// Chunks  The window is shorter than a prefill batch, which therefore passes through it in chunks.
#include <math.h>
#include <string.h>

#include "attend.h"

enum {
    MAX_SPLIT_QUERIES = 256,  // With more there are enough tiles to go round.
    TASKS_PER_THREAD = 8,
};

#define HALF_LIMIT 65504.0f
#define QUERY_LIMIT 1e18f  // No product with a head of finite keys overflows.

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

// Queries are numbered row * group + member, from the batch's first row.
typedef struct {
    const bee_segment *segment;
    int first, count;
} tile_range;

typedef struct {
    const bee_attention *op;
    const bee_step *step;
    int head_dim, first_row, rows;
    size_t head_queries;  // Room for each KV head, in the arrays that follow.
    float *queries;
    char *prepared;
    bee_partial parts;  // [span][head][query], if the spans are shared out.
    tile_range *tiles;
    int tile_count, spans;
} layout;

typedef struct {
    bee_tile tile;
    bee_partial whole, part;
} workspace;

static bee_partial take_partial(bee_arena *arena, size_t queries, int head_dim) {
    bee_softmax *softmax = bee_take(arena, queries, sizeof(bee_softmax));
    return (bee_partial){softmax, bee_take(arena, queries * head_dim, sizeof(float))};
}

static layout lay_out(const bee_attention *op, int rows, bee_arena *shared) {
    const bee_cache *cache = op->cache;
    layout l = {.op = op, .head_dim = cache->head_dim, .head_queries = (size_t)rows * op->group};
    const size_t queries = l.head_queries * cache->heads;
    const size_t split_queries = bee_min(queries, MAX_SPLIT_QUERIES);
    l.queries = bee_take(shared, queries * l.head_dim, sizeof(float));
    l.prepared = bee_take(shared, queries, cache->codecs[BEE_KEYS].query_bytes);
    l.tiles =
        bee_take(shared, l.head_queries / BEE_TILE_QUERIES + cache->slots, sizeof(tile_range));
    l.parts = take_partial(shared, split_queries * spans_before(cache->context), l.head_dim);
    return l;
}

static void take_workspace(workspace *w, int head_dim, bee_arena *local) {
    w->tile.scores = bee_take(local, BEE_TILE_QUERIES * BEE_PAGE, sizeof(float));
    w->tile.spare = bee_take(local, BEE_TILE_QUERIES * BEE_PAGE, sizeof(float));
    w->tile.rows = bee_take(local, BEE_PAGE * head_dim, sizeof(float));
    w->whole = take_partial(local, BEE_TILE_QUERIES, head_dim);
    w->part = take_partial(local, BEE_TILE_QUERIES, head_dim);
}

static void measure(const void *argument, int rows, bee_arena *shared, bee_arena *local) {
    const bee_attention *op = argument;
    lay_out(op, rows, shared);
    take_workspace(&(workspace){0}, op->cache->head_dim, local);
    bee_cache_measure_seal(op->cache, local);
}

static void change_basis(const layout *l, bee_side side, bool back, float *x) {
    const bee_codec *codec = &l->op->cache->codecs[side];
    if (!codec->basis_size) return;
    const float *first = back ? codec->signs_after : codec->signs_before;
    const float *last = back ? codec->signs_before : codec->signs_after;
    l->step->floats->hadamard(x, first, last, codec->basis_size, l->head_dim);
}

// What a key and a query both go through.
static void turn(const layout *l, int row, int head, const float *x, const float *norm,
                 const float *scales, float *out) {
    const bee_attention *op = l->op;
    const bee_floats *floats = l->step->floats;
    if (norm) {
        floats->norm(x, norm, op->epsilon, false, out, l->head_dim);
    } else {
        memcpy(out, x, l->head_dim * sizeof(float));
    }
    if (op->angles.width) {
        floats->rotate(out, bee_row(op->angles, row), op->angles.width / 2, op->adjacent);
    }
    if (scales) floats->multiply(out, scales + head * l->head_dim, out, l->head_dim);
    change_basis(l, BEE_KEYS, false, out);
}

static void store(const layout *l, const bee_lane *lane, int row, bee_side side, float *x) {
    uint16_t halves[l->head_dim];
    l->step->floats->make_finite(x, HALF_LIMIT, l->head_dim);
    l->step->floats->to_halves(x, halves, l->head_dim);
    bee_cache_put(lane, lane->segment->start + row - lane->segment->first_row, side, halves);
}

static const float *raw_query(const layout *l, int row, int query_head) {
    return bee_row(l->op->q, row) + query_head * l->head_dim * (l->op->gated ? 2 : 1);
}

static void prepare_queries(const layout *l, int row, int head) {
    const bee_attention *op = l->op;
    const bee_codec *codec = &op->cache->codecs[BEE_KEYS];
    for (int member = 0; member < op->group; member++) {
        const size_t number = head * l->head_queries + (row - l->first_row) * op->group + member;
        float *query = l->queries + number * l->head_dim;
        const float *raw = raw_query(l, row, head * op->group + member);
        turn(l, row, head, raw, op->query_norm, op->query_scales, query);
        l->step->floats->scale_add(query, op->scale * (float)M_LOG2E, NULL, query, l->head_dim);
        l->step->floats->make_finite(query, QUERY_LIMIT, l->head_dim);
        if (codec->prepare) {
            char *prepared = l->prepared + number * codec->query_bytes;
            codec->prepare(codec->context, l->head_dim, query, prepared);
        }
    }
}

static void store_items(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    const bee_attention *op = l->op;
    const bee_batch *batch = l->step->batch;
    float x[l->head_dim];
    for (int item = begin; item < end; item++) {
        const int head = item / l->rows, row = l->first_row + item % l->rows;
        const bee_lane lane = {op->cache, &batch->segments[batch->owners[row]], op->layer, head};
        turn(l, row, head, bee_row(op->k, row) + head * l->head_dim, op->key_norm, op->key_scales,
             x);
        store(l, &lane, row, BEE_KEYS, x);
        memcpy(x, bee_row(op->v, row) + head * l->head_dim, sizeof x);
        change_basis(l, BEE_VALUES, false, x);
        store(l, &lane, row, BEE_VALUES, x);
        prepare_queries(l, row, head);
    }
}

static bee_view view_of(const layout *l, const bee_segment *segment, int row) {
    const bee_attention *op = l->op;
    const int depth = segment->parents ? l->step->batch->depths[segment->first_row + row] : row;
    const int index = segment->start + depth;
    int begin = op->cache->paged ? 0 : bee_max(segment->start - op->cache->recent, 0);
    if (op->window) begin = bee_max(begin, index - op->window + 1);
    const int end = op->causal ? index + 1 : segment->start + segment->count;
    return (bee_view){row, begin, end, bee_paged(op->cache, index)};
}

static void describe_tile(const layout *l, const tile_range *range, int head, bee_tile *tile) {
    const bee_attention *op = l->op;
    const bee_segment *segment = range->segment;
    const bee_codec *codec = &op->cache->codecs[BEE_KEYS];
    const size_t number = head * l->head_queries + range->first;
    tile->floats = l->step->floats;
    tile->lane = (bee_lane){op->cache, segment, op->layer, head};
    tile->count = range->count;
    tile->queries = l->queries + number * l->head_dim;
    tile->prepared = tile->queries;
    if (codec->prepare) tile->prepared = l->prepared + number * codec->query_bytes;
    tile->depths = l->step->batch->depths + segment->first_row;
    tile->causal = op->causal;
    for (int q = 0; q < range->count; q++) {
        const int row = l->first_row + (range->first + q) / op->group;
        const bee_view view = tile->views[q] = view_of(l, segment, row - segment->first_row);
        const bee_view any = q ? tile->any : view, all = q ? tile->all : view;
        tile->any = (bee_view){0, bee_min(any.begin, view.begin), bee_max(any.end, view.end),
                               bee_max(any.paged, view.paged)};
        tile->all = (bee_view){0, bee_max(all.begin, view.begin), bee_min(all.end, view.end),
                               bee_min(all.paged, view.paged)};
    }
}

static void attend_span(const layout *l, const bee_tile *tile, int block, bee_partial partial) {
    for (int q = 0; q < tile->count; q++) partial.softmax[q] = BEE_EMPTY_SOFTMAX;
    memset(partial.sums, 0, tile->count * l->head_dim * sizeof(float));
    bee_attend(tile, block, span_end(block), partial);
}

static void merge(const layout *l, int count, bee_partial whole, bee_partial part) {
    for (int q = 0; q < count; q++) {
        bee_softmax *old = &whole.softmax[q], new = part.softmax[q];
        float *sums = whole.sums + q * l->head_dim;
        const float *added = part.sums + q * l->head_dim;
        const float shrink = exp2f(-fabsf(new.peak - old->peak));
        if (new.peak > old->peak) {
            *old = (bee_softmax){new.peak, old->total * shrink + new.total};
            l->step->floats->scale_add(sums, shrink, added, sums, l->head_dim);
        } else {
            old->total += new.total * shrink;
            l->step->floats->scale_add(added, shrink, sums, sums, l->head_dim);
        }
    }
}

static void finish(const layout *l, const tile_range *range, int head, bee_partial whole) {
    const bee_attention *op = l->op;
    const bee_floats *floats = l->step->floats;
    for (int q = 0; q < range->count; q++) {
        const int row = l->first_row + (range->first + q) / op->group;
        const int query_head = head * op->group + (range->first + q) % op->group;
        float *out = bee_row(op->out, row) + query_head * l->head_dim;
        const float *sums = whole.sums + q * l->head_dim;
        floats->scale_add(sums, 1 / whole.softmax[q].total, NULL, out, l->head_dim);
        change_basis(l, BEE_VALUES, true, out);
        const float *gate = raw_query(l, row, query_head) + l->head_dim;
        if (op->gated) floats->activate(BEE_SIGMOID, gate, out, out, l->head_dim);
    }
}

static void attend_tiles(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    workspace w;
    bee_arena local = bee_local(l->step, thread);
    take_workspace(&w, l->head_dim, &local);
    for (int item = begin; item < end; item++) {
        const tile_range *range = &l->tiles[item % l->tile_count];
        describe_tile(l, range, item / l->tile_count, &w.tile);
        int block = w.tile.any.begin / BEE_PAGE;
        attend_span(l, &w.tile, block, w.whole);
        while ((block = span_end(block)) * BEE_PAGE < w.tile.any.end) {
            attend_span(l, &w.tile, block, w.part);
            merge(l, range->count, w.whole, w.part);
        }
        finish(l, range, w.tile.lane.head, w.whole);
    }
}

static bee_partial shared_part(const layout *l, int span, int head, const tile_range *range) {
    const size_t number = (span * l->op->cache->heads + head) * l->head_queries + range->first;
    return (bee_partial){l->parts.softmax + number, l->parts.sums + number * l->head_dim};
}

static void attend_spans(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    workspace w;
    bee_arena local = bee_local(l->step, thread);
    take_workspace(&w, l->head_dim, &local);
    for (int item = begin; item < end; item++) {
        const int span = item % l->spans, head = item / l->spans / l->tile_count;
        const tile_range *range = &l->tiles[item / l->spans % l->tile_count];
        int block = 0;
        for (int earlier = 0; earlier < span; earlier++) block = span_end(block);
        describe_tile(l, range, head, &w.tile);
        attend_span(l, &w.tile, block, shared_part(l, span, head, range));
    }
}

static void merge_spans(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    for (int item = begin; item < end; item++) {
        const int head = item / l->tile_count;
        const tile_range *range = &l->tiles[item % l->tile_count];
        const bee_partial whole = shared_part(l, 0, head, range);
        for (int span = 1; span < l->spans; span++) {
            merge(l, range->count, whole, shared_part(l, span, head, range));
        }
        finish(l, range, head, whole);
    }
}

static void cut_tiles(layout *l) {
    const bee_batch *batch = l->step->batch;
    int deepest = 0;
    for (const bee_segment *s = batch->segments; s < batch->segments + batch->segment_count; s++) {
        const int first = (s->first_row - l->first_row) * l->op->group;
        const int end = first + s->count * l->op->group;
        for (int at = first; at < end; at += BEE_TILE_QUERIES) {
            l->tiles[l->tile_count++] = (tile_range){s, at, bee_min(end - at, BEE_TILE_QUERIES)};
        }
        deepest = bee_max(deepest, s->start + s->count);
    }
    l->spans = spans_before(deepest);
}

// The batch's segments must fit in the window.
static void run_chunk(const bee_attention *op, bee_step step) {
    const bee_cache *cache = op->cache;
    layout l = lay_out(op, step.rows, &step.shared);
    l.step = &step;
    l.first_row = step.batch->segments->first_row;
    l.rows = step.rows;
    bee_pool_run_light(step.pool, store_items, &l, l.rows * cache->heads,
                       (BEE_KEY_GROUP + op->group) * l.head_dim);
    bee_cache_seal(cache, op->layer, &step);

    cut_tiles(&l);
    const int tasks = l.tile_count * cache->heads, threads = bee_pool_threads(step.pool);
    const int queries = l.head_queries * cache->heads;
    const bool scarce = threads > 1 && tasks < TASKS_PER_THREAD * threads;
    if (scarce && queries <= MAX_SPLIT_QUERIES && l.spans > 1 &&
        l.spans <= spans_before(cache->context)) {
        bee_pool_run(step.pool, attend_spans, &l, tasks * l.spans, 1);
        bee_pool_run_light(step.pool, merge_spans, &l, tasks,
                           l.spans * l.tiles->count * l.head_dim);
    } else {
        bee_pool_run(step.pool, attend_tiles, &l, tasks, 1);
    }
}

static void run(const void *argument, bee_step *step) {
    const bee_attention *op = argument;
    const bee_cache *cache = op->cache;
    const bee_segment *whole = step->batch->segments;
    if (!cache->paged || !op->causal || step->batch->segment_count > 1 || whole->parents) {
        run_chunk(op, *step);
        return;
    }
    bee_segment chunk = *whole;
    bee_batch batch = *step->batch;
    bee_step part = *step;
    batch.segments = &chunk;
    part.batch = &batch;
    for (const int end = whole->start + whole->count; chunk.start < end;) {
        int oldest = bee_paged(cache, chunk.start);  // The first block that must stay.
        if (chunk.seal_begin < whole->seal_end) {
            oldest = bee_min(oldest, chunk.seal_begin / cache->layers);
        }
        const int stop = bee_min(end, (oldest + cache->blocks) * BEE_PAGE);
        part.rows = chunk.count = stop - chunk.start;
        chunk.seal_end = bee_min(whole->seal_end, stop / BEE_PAGE * cache->layers);
        run_chunk(op, part);
        chunk.seal_begin = bee_max(chunk.seal_begin, chunk.seal_end);
        chunk.first_row += chunk.count;
        chunk.start = stop;
    }
}

static void commit(const void *argument, bee_step *step) {
    const bee_attention *op = argument;
    bee_cache_commit(op->cache, op->layer, step);
}

const bee_op_type bee_attention_type = {
    .name = "attention", .run = run, .measure = measure, .commit = commit};
