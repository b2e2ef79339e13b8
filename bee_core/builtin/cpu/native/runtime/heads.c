// What happens to each head before attention and after it: norms, RoPE, scales, bases and gates.
#include <math.h>
#include <string.h>

#include "chunk.h"

#define HALF_LIMIT 65504.0f
#define QUERY_LIMIT 1e18f  // No product with a head of finite keys overflows.

static void change_basis(const bee_chunk *c, bee_side side, bool back, float *x) {
    const bee_codec *codec = &c->op->cache->codecs[side];
    if (!codec->basis_size) return;
    const float *first = back ? codec->signs_after : codec->signs_before;
    const float *last = back ? codec->signs_before : codec->signs_after;
    c->step->floats->hadamard(x, first, last, codec->basis_size, c->head_dim);
}

// What a key and a query both go through.
static void turn(const bee_chunk *c, int row, int head, const float *x, const float *norm,
                 const float *scales, float *out) {
    const bee_attention *op = c->op;
    const bee_floats *floats = c->step->floats;
    if (norm) {
        floats->norm(x, norm, op->epsilon, false, out, c->head_dim);
    } else {
        memcpy(out, x, c->head_dim * sizeof(float));
    }
    if (op->angles.width) {
        floats->rotate(out, bee_row(op->angles, row), op->angles.width / 2, op->adjacent);
    }
    if (scales) floats->multiply(out, scales + head * c->head_dim, out, c->head_dim);
    change_basis(c, BEE_KEYS, false, out);
}

static void store(const bee_chunk *c, const bee_lane *lane, int row, bee_side side, float *x) {
    uint16_t halves[c->head_dim];
    c->step->floats->make_finite(x, HALF_LIMIT, c->head_dim);
    c->step->floats->to_halves(x, halves, c->head_dim);
    bee_cache_put(lane, lane->segment->start + row - lane->segment->first_row, side, halves);
}

static const float *raw_query(const bee_chunk *c, int row, int query_head) {
    return bee_row(c->op->q, row) + query_head * c->head_dim * (c->op->gated ? 2 : 1);
}

// For a softmax in base 2.
static float query_scale(const bee_chunk *c, int row) {
    const bee_attention *op = c->op;
    const float scale = op->scale * (float)M_LOG2E;
    if (!op->scale_interval) return scale;
    const int intervals = c->step->batch->coordinates[3 * row] / op->scale_interval;
    return scale * (1 + op->scale_strength * log1pf(intervals));
}

static void prepare_queries(const bee_chunk *c, int row, int head) {
    const bee_attention *op = c->op;
    const bee_codec *codec = &op->cache->codecs[BEE_KEYS];
    for (int member = 0; member < op->group; member++) {
        const size_t number = head * c->head_queries + (row - c->first_row) * op->group + member;
        float *query = c->queries + number * c->head_dim;
        const float *raw = raw_query(c, row, head * op->group + member);
        turn(c, row, head, raw, op->query_norm, op->query_scales, query);
        c->step->floats->scale_add(query, query_scale(c, row), NULL, query, c->head_dim);
        c->step->floats->make_finite(query, QUERY_LIMIT, c->head_dim);
        if (codec->prepare) {
            char *prepared = c->prepared + number * codec->query_bytes;
            codec->prepare(codec->context, c->head_dim, query, prepared);
        }
    }
}

static void store_head(const bee_chunk *c, int row, int head) {
    const bee_attention *op = c->op;
    const bee_batch *batch = c->step->batch;
    const int owner = batch->segment_count > 1 ? batch->owners[row] : 0;
    const bee_lane lane = {op->cache, &batch->segments[owner], op->layer, head};
    float x[c->head_dim];
    turn(c, row, head, bee_row(op->k, row) + head * c->head_dim, op->key_norm, op->key_scales, x);
    store(c, &lane, row, BEE_KEYS, x);
    memcpy(x, bee_row(op->v, row) + head * c->head_dim, sizeof x);
    if (op->value_norm) c->step->floats->norm(x, op->value_norm, op->epsilon, false, x, c->head_dim);
    change_basis(c, BEE_VALUES, false, x);
    store(c, &lane, row, BEE_VALUES, x);
}

static void store_items(const void *job, int begin, int end, int thread) {
    const bee_chunk *c = job;
    for (int item = begin; item < end; item++) {
        const int head = item / c->rows, row = c->first_row + item % c->rows;
        if (c->op->store) store_head(c, row, head);
        prepare_queries(c, row, head);
    }
}

void bee_start_heads(const bee_chunk *c) {
    // A key's channels go to different cache lines, which makes it as costly as a whole group.
    const int floats = (BEE_KEY_GROUP + c->op->group) * c->head_dim;
    bee_pool_run_light(c->step->pool, store_items, c, c->rows * c->op->cache->heads, floats);
}

void bee_finish_queries(const bee_chunk *c, const bee_tile_range *range, int head,
                        bee_partial whole) {
    const bee_attention *op = c->op;
    const bee_floats *floats = c->step->floats;
    for (int q = 0; q < range->count; q++) {
        const int row = c->first_row + (range->first + q) / op->group;
        const int query_head = head * op->group + (range->first + q) % op->group;
        float *out = bee_row(op->out, row) + query_head * c->head_dim;
        const float *sums = whole.sums + q * c->head_dim;
        float total = whole.softmax[q].total;
        if (op->sink_logits) {
            total += exp2f(op->sink_logits[query_head] * (float)M_LOG2E - whole.softmax[q].peak);
        }
        floats->scale_add(sums, 1 / total, NULL, out, c->head_dim);
        change_basis(c, BEE_VALUES, true, out);
        const float *gate = raw_query(c, row, query_head) + c->head_dim;
        if (op->gated) floats->activate(BEE_SIGMOID, gate, out, out, c->head_dim);
    }
}
