#include "delta_rule.h"

#include <math.h>
#include <string.h>

// Committed rows go through all of a head's strips this many at a time, while they are in cache.
enum { ROWS_TOGETHER = 32 };

typedef struct {
    float decay, beta;
    float overlap;  // key . query
} gates;

typedef struct {
    const bee_delta_rule *op;
    const bee_step *step;
    const bee_segment *segments;
    bee_value qkv, beta, alpha;  // The op's own or, in a commit, the journal's.
    bool outputs;                // A commit has none, and runs one segment at a time.
    int first_row, rows;
    float *mixed;  // [head of q, k or v][row][channel]: a head's rows are read together.
} layout;

typedef struct {
    gates *gates;    // [row]
    float *changes;  // [row][BEE_STRIP]
    float *strip;    // The state after draft row `held`.
    int held;
} workspace;

static int strips(const bee_delta_rule *op) { return bee_parts(op->value_dim, BEE_STRIP); }

static size_t strip_floats(const bee_delta_rule *op) { return (size_t)op->key_dim * BEE_STRIP; }

static float *strip_of(const bee_delta_rule *op, int slot, int head, int strip) {
    return op->state + slot * op->slot_floats + (head * strips(op) + strip) * strip_floats(op);
}

static bee_value history_of(const bee_delta_rule *op, int slot) {
    return (bee_value){strip_of(op, slot, op->value_heads, 0), op->qkv.width};
}

static float *take_mixed(const bee_delta_rule *op, int rows, bee_arena *shared) {
    return bee_take(shared, (size_t)rows * op->qkv.width, sizeof(float));
}

static workspace take_workspace(const bee_delta_rule *op, int rows, bee_arena *local) {
    workspace w = {.gates = bee_take(local, rows, sizeof(gates))};
    w.changes = bee_take(local, rows * BEE_STRIP, sizeof(float));
    w.strip = bee_take(local, strip_floats(op), sizeof(float));
    return w;
}

static void measure(const void *op, int rows, bee_arena *shared, bee_arena *local) {
    take_mixed(op, rows, shared);
    take_workspace(op, rows, local);
}

// Heads are numbered through q, k and v, as their channels lie.
static int first_channel(const bee_delta_rule *op, int head) {
    const int keyed = bee_min(head, 2 * op->key_heads);
    return keyed * op->key_dim + (head - keyed) * op->value_dim;
}

static bee_value mixed_head(const layout *l, int head, const bee_segment *segment) {
    const int width = head < 2 * l->op->key_heads ? l->op->key_dim : l->op->value_dim;
    const size_t skipped = (size_t)(segment->first_row - l->first_row) * width;
    return (bee_value){l->mixed + (size_t)first_channel(l->op, head) * l->rows + skipped, width};
}

// Rows before a segment are numbered -1, -2 and so on.
static int parent_of(const bee_segment *segment, int row) {
    return segment->parents && row >= 0 ? segment->parents[row] : row - 1;
}

static const float *raw_row(const layout *l, const bee_segment *segment, int row) {
    if (row >= 0) return bee_row(l->qkv, segment->first_row + row);
    return bee_row(history_of(l->op, segment->slot), l->op->taps - 1 + row);
}

static void mix(const layout *l, const bee_segment *segment, int row, int head) {
    const bee_delta_rule *op = l->op;
    const bee_floats *floats = l->step->floats;
    const int channel = first_channel(op, head);
    const float *taps[BEE_MAX_TAPS];
    for (int tap = op->taps - 1, at = row; tap >= 0; tap--, at = parent_of(segment, at)) {
        taps[tap] = raw_row(l, segment, at) + channel;
    }
    const bee_value mixed = mixed_head(l, head, segment);
    float *out = bee_row(mixed, row);
    floats->convolve(taps, op->convolution + channel, op->qkv.width, op->taps, out, mixed.width);
    floats->activate(BEE_SILU, out, NULL, out, mixed.width);
    if (head >= 2 * op->key_heads) return;
    float factor = 1 / sqrtf(floats->dot(out, out, mixed.width) + 1e-6f);
    if (head < op->key_heads) factor /= sqrtf(op->key_dim);
    floats->scale_add(out, factor, NULL, out, mixed.width);
}

static int head_count(const bee_delta_rule *op) { return 2 * op->key_heads + op->value_heads; }

static void mix_items(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    const int heads = head_count(l->op);
    for (int item = begin; item < end; item++) {
        const int row = l->first_row + item / heads;
        const bee_segment *segment = l->segments + (l->outputs ? l->step->batch->owners[row] : 0);
        mix(l, segment, row - segment->first_row, item % heads);
    }
}

typedef struct {
    const bee_floats *floats;
    const bee_segment *segment;
    bee_value queries, keys, values;
    float *state;  // One strip.
} recurrence;

static void remember(const recurrence *r, const workspace *w, int row, const float *before,
                     float *after) {
    r->floats->remember(before, w->gates[row].decay, bee_row(r->keys, row),
                        w->changes + row * BEE_STRIP, r->keys.width, after);
}

// One working strip serves a whole tree: to reach another branch, replay the changes on its path.
static const float *state_after(const recurrence *r, workspace *w, int row) {
    if (row < 0) return r->state;
    if (row != w->held) remember(r, w, row, state_after(r, w, r->segment->parents[row]), w->strip);
    w->held = row;
    return w->strip;
}

// Both products are taken with the state before the row, so a leaf never has to update it:
// o = decay * S.T q + (k . q) * change. The output replaces the value.
static void run_strip(const recurrence *r, workspace *w, int column, int begin, int end) {
    const bee_segment *segment = r->segment;
    const int width = bee_min(r->values.width - column, BEE_STRIP);
    w->held = -1;
    for (int row = begin; row < end; row++) {
        const float *state = segment->parents ? state_after(r, w, segment->parents[row]) : r->state;
        float by_key[BEE_STRIP], by_query[BEE_STRIP];
        r->floats->recall(state, bee_row(r->keys, row), bee_row(r->queries, row), r->keys.width,
                          by_key, by_query);
        const gates g = w->gates[row];
        float *restrict value = bee_row(r->values, row) + column;
        float *restrict change = w->changes + row * BEE_STRIP;
        for (int i = 0; i < width; i++) {
            change[i] = g.beta * (value[i] - g.decay * by_key[i]);
            value[i] = g.decay * by_query[i] + g.overlap * change[i];
        }
        for (int i = width; i < BEE_STRIP; i++) change[i] = 0;
        if (!segment->parents) remember(r, w, row, r->state, r->state);
    }
}

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

static void run_rows(const layout *l, recurrence *r, workspace *w, int head, int begin, int end) {
    const bee_delta_rule *op = l->op;
    const int first_row = r->segment->first_row;
    for (int row = begin; row < end; row++) {
        const float alpha = bee_row(l->alpha, first_row + row)[head];
        const float beta = bee_row(l->beta, first_row + row)[head];
        w->gates[row] = (gates){
            .decay = expf(op->decay[head] * softplus(alpha + op->alpha_bias[head])),
            .beta = 1 / (1 + expf(-beta)),
            .overlap = r->floats->dot(bee_row(r->keys, row), bee_row(r->queries, row), op->key_dim),
        };
    }
    for (int strip = 0; strip < strips(op); strip++) {
        r->state = strip_of(op, r->segment->slot, head, strip);
        run_strip(r, w, strip * BEE_STRIP, begin, end);
    }
    for (int row = begin; l->outputs && row < end; row++) {
        const float *z = bee_row(op->z, first_row + row) + head * op->value_dim;
        float *out = bee_row(op->out, first_row + row) + head * op->value_dim;
        r->floats->norm(bee_row(r->values, row), op->norm, op->epsilon, false, out, op->value_dim);
        r->floats->activate(BEE_SILU, z, out, out, op->value_dim);
    }
}

static void run_head(const layout *l, const bee_segment *segment, int head, workspace *w) {
    const int key_heads = l->op->key_heads;
    recurrence r = {
        .floats = l->step->floats,
        .segment = segment,
        .queries = mixed_head(l, head % key_heads, segment),
        .keys = mixed_head(l, key_heads + head % key_heads, segment),
        .values = mixed_head(l, 2 * key_heads + head, segment),
    };
    const int together = segment->parents ? segment->count : ROWS_TOGETHER;
    for (int row = 0; row < segment->count; row += together) {
        run_rows(l, &r, w, head, row, bee_min(row + together, segment->count));
    }
}

static void run_heads(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    bee_arena local = bee_local(l->step, thread);
    workspace w = take_workspace(l->op, l->rows, &local);
    for (int item = begin; item < end; item++) {
        run_head(l, &l->segments[item / l->op->value_heads], item % l->op->value_heads, &w);
    }
}

// Convolve, run the recurrence, and move on the history of the rows that commit.
static void advance(const layout *l, int segment_count) {
    const bee_delta_rule *op = l->op;
    bee_pool_run_light(l->step->pool, mix_items, l, l->rows * head_count(op),
                       op->taps * op->key_dim);
    bee_pool_run(l->step->pool, run_heads, l, segment_count * op->value_heads, 1);
    for (const bee_segment *s = l->segments; s < l->segments + segment_count; s++) {
        for (int kept = 0; !s->parents && kept < op->taps - 1; kept++) {
            const float *row = raw_row(l, s, s->count - (op->taps - 1) + kept);
            memcpy(bee_row(history_of(op, s->slot), kept), row, op->qkv.width * sizeof(float));
        }
    }
}

static layout journal_layout(const bee_delta_rule *op, const bee_step *step) {
    const int width = op->qkv.width + 2 * op->value_heads;
    float *beta = op->journal + op->qkv.width, *alpha = beta + op->value_heads;
    return (layout){
        .op = op,
        .step = step,
        .qkv = {op->journal, width},
        .beta = {beta, width},
        .alpha = {alpha, width},
    };
}

static void write_journal(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    const bee_delta_rule *op = l->op;
    const layout journal = journal_layout(op, l->step);
    for (int row = begin; row < end; row++) {
        if (!l->segments[l->step->batch->owners[row]].parents) continue;
        memcpy(bee_row(journal.qkv, row), bee_row(op->qkv, row), op->qkv.width * sizeof(float));
        memcpy(bee_row(journal.beta, row), bee_row(op->beta, row), op->value_heads * sizeof(float));
        memcpy(bee_row(journal.alpha, row), bee_row(op->alpha, row),
               op->value_heads * sizeof(float));
    }
}

static void run(const void *argument, bee_step *step) {
    const bee_delta_rule *op = argument;
    const bee_batch *batch = step->batch;
    const layout l = {
        .op = op,
        .step = step,
        .segments = batch->segments,
        .qkv = op->qkv,
        .beta = op->beta,
        .alpha = op->alpha,
        .outputs = true,
        .rows = batch->rows,
        .mixed = take_mixed(op, batch->rows, &step->shared),
    };
    for (const bee_segment *s = batch->segments; s < batch->segments + batch->segment_count; s++) {
        float *state = strip_of(op, s->slot, 0, 0);
        const float *end = bee_row(history_of(op, s->slot), op->taps - 1);
        if (s->start == 0) memset(state, 0, (end - state) * sizeof(float));
    }
    bee_pool_run_light(step->pool, write_journal, &l, batch->rows, op->qkv.width);
    advance(&l, batch->segment_count);
}

// Close up each path in the journal, then run it as a chain.
static void commit(const void *argument, bee_step *step) {
    const bee_delta_rule *op = argument;
    layout l = journal_layout(op, step);
    l.mixed = take_mixed(op, step->rows, &step->shared);
    for (int i = 0; i < step->batch->segment_count; i++) {
        bee_segment chain = step->batch->segments[i];
        for (int depth = 0; depth < chain.path_length; depth++) {
            memmove(bee_row(l.qkv, chain.first_row + depth),
                    bee_row(l.qkv, chain.first_row + chain.path[depth]),
                    l.qkv.width * sizeof(float));
        }
        chain.parents = NULL;
        l.segments = &chain;
        l.first_row = chain.first_row;
        l.rows = chain.count = chain.path_length;
        if (chain.count) advance(&l, 1);
    }
}

const bee_op_type bee_delta_rule_type = {
    .name = "delta_rule", .run = run, .measure = measure, .commit = commit};
