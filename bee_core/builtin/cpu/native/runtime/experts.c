// Routed experts. A visit is one row's use of one expert. Visits are sorted by expert, so that each
// expert's weights are read once for the whole batch; a row then sums its visits in order of rank,
// whatever else the batch holds.
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "dense_ops.h"

typedef struct {
    int expert, place;  // `place` is the visit's row in the sorted matrices, or -1 if it has none.
    float weight;
} visit;

typedef struct {
    const bee_experts *op;
    const bee_step *step;
    bee_input x, router_x, sorted_x;
    bee_product first[3];  // The router and, if there are any, the shared expert and its gate.
    int first_count;
    bee_factor ups, gates;  // The forms of `x` that the experts read.
    bee_mlp_stages routed, shared;
    bee_value logits, shared_logit;
    visit *visits;  // [row][rank]
    int *starts;    // Of each expert's places, and the end of the last.
    bee_product *products;
} layout;

static bee_value take_value(bee_arena *shared, size_t rows, int width) {
    return (bee_value){bee_take(shared, rows * width, sizeof(float)), width};
}

static bee_value add_projection(layout *l, bee_linear linear, bee_input *x, bee_arena *shared) {
    const bee_value out = take_value(shared, l->x.rows, linear.matrix.rows);
    const bee_factor factor = bee_factor_of(linear, x, shared);
    l->first[l->first_count++] = (bee_product){.main = factor, .rows = l->x.rows, .out = out};
    return out;
}

static void lay_out(layout *l, const bee_experts *op, int rows, bee_arena *shared) {
    const int visits = rows * op->top_k;
    *l = (layout){
        .op = op, .x = {.x = op->x, .rows = rows}, .sorted_x = {.x = op->x, .rows = visits}};
    l->router_x = (bee_input){.x = op->router_x, .rows = rows};
    bee_input *routed = op->router_x.width ? &l->router_x : &l->x;
    l->logits = op->logits.width ? op->logits : add_projection(l, op->router, routed, shared);
    const int experts = l->logits.width;
    if (op->shared_gate.matrix.kernels)
        l->shared_logit = add_projection(l, op->shared_gate, &l->x, shared);
    if (op->shared.up.matrix.kernels) {
        const bee_value out = take_value(shared, rows, op->out.width);
        bee_lay_out_mlp(&l->shared, &op->shared, &l->x, out, shared);
        l->first[l->first_count++] = l->shared.widen;
    }
    l->ups = bee_factor_of(op->experts.up, &l->x, shared);
    l->gates = bee_factor_of(op->experts.gate, &l->x, shared);
    const bee_value outputs = take_value(shared, visits, op->out.width);
    bee_lay_out_mlp(&l->routed, &op->experts, &l->sorted_x, outputs, shared);
    l->visits = bee_take(shared, visits, sizeof(visit));
    l->starts = bee_take(shared, experts + 1, sizeof(int));
    l->products = bee_take(shared, experts + 1, sizeof(bee_product));
}

static void measure(const void *op, int rows, bee_arena *shared, bee_arena *local) {
    layout l;
    lay_out(&l, op, rows, shared);
    for (int i = 0; i < l.first_count; i++) bee_measure_product(&l.first[i], rows, local);
    bee_measure_product(&l.routed.widen, rows, local);
    bee_measure_product(&l.routed.narrow, rows, local);
    if (l.shared.narrow.rows) bee_measure_mlp(&l.shared, local);
}

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Insert each score into a short sorted list. Even NaNs leave it with `top_k` different experts.
static void choose_experts(const bee_experts *op, const float *logits, int count, visit *best) {
    for (int expert = 0; expert < count; expert++) {
        float score = op->sigmoid ? sigmoid(logits[expert]) : logits[expert];
        if (op->selection_bias) score += op->selection_bias[expert];
        int rank = bee_min(expert, op->top_k);
        for (; rank > 0 && score > best[rank - 1].weight; rank--) {
            if (rank < op->top_k) best[rank] = best[rank - 1];
        }
        if (rank < op->top_k) best[rank] = (visit){.expert = expert, .weight = score};
    }
}

static void weigh_experts(const bee_experts *op, const float *logits, visit *best) {
    const float peak = logits[best->expert];
    float total = 0;
    for (visit *v = best; v < best + op->top_k; v++) {
        v->weight = op->sigmoid ? sigmoid(logits[v->expert]) : expf(logits[v->expert] - peak);
        total += v->weight;
    }
    for (visit *v = best; v < best + op->top_k; v++) {
        v->weight /= total;
        if (op->expert_scales) v->weight *= op->expert_scales[v->expert];
    }
}

static void route_rows(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    const int top_k = l->op->top_k;
    for (int row = begin; row < end; row++) {
        choose_experts(l->op, bee_row(l->logits, row), l->logits.width, l->visits + row * top_k);
        weigh_experts(l->op, bee_row(l->logits, row), l->visits + row * top_k);
    }
}

static int slot_of(const layout *l, int expert) {
    return l->op->slots ? (int)l->op->slots[expert] : expert;
}

static void sort_visits(const layout *l) {
    const int experts = l->logits.width, visits = l->sorted_x.rows;
    memset(l->starts, 0, (experts + 1) * sizeof(int));
    for (int i = 0; i < visits; i++)
        l->starts[l->visits[i].expert] += slot_of(l, l->visits[i].expert) >= 0;
    for (int expert = 0; expert < experts; expert++) l->starts[expert + 1] += l->starts[expert];
    for (int i = visits - 1; i >= 0; i--) {
        const int expert = l->visits[i].expert;
        l->visits[i].place = slot_of(l, expert) < 0 ? -1 : --l->starts[expert];
    }
}

static bee_linear nth_expert(const layout *l, bee_linear first, size_t expert) {
    const size_t stride = first.stride ?: first.matrix.kernels->packed_bytes(&first.matrix);
    first.matrix.data = (const char *)first.matrix.data + slot_of(l, expert) * stride;
    if (first.bias) first.bias += expert * first.matrix.rows;
    return first;
}

static void request(const layout *l, bee_linear first, int expert) {
    const bee_matrix matrix = nth_expert(l, first, expert).matrix;
    const uintptr_t begin = (uintptr_t)matrix.data;
    const uintptr_t end = begin + matrix.kernels->packed_bytes(&matrix);
    const uintptr_t page = begin - begin % sysconf(_SC_PAGESIZE);
    posix_madvise((void *)page, end - page, POSIX_MADV_WILLNEED);
}

// Have the disk fetch all the chosen experts at once, rather than one fault after another.
static void request_experts(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    for (int expert = begin; expert < end; expert++) {
        if (l->starts[expert] == l->starts[expert + 1]) continue;
        request(l, l->op->experts.gate, expert);
        request(l, l->op->experts.up, expert);
        request(l, l->op->experts.down, expert);
    }
}

static size_t input_bytes(const bee_factor *factor) {
    return factor->linear.matrix.kernels->input_bytes(factor->linear.matrix.columns);
}

static void copy_input(const bee_factor *from, size_t row, const bee_factor *to, size_t place) {
    const size_t bytes = input_bytes(from);
    memcpy((char *)to->inputs + place * bytes, from->inputs + row * bytes, bytes);
}

static void gather_inputs(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    const bee_product *sorted = &l->routed.widen;
    for (int i = begin; i < end; i++) {
        const int row = i / l->op->top_k, place = l->visits[i].place;
        if (place < 0) continue;
        copy_input(&l->ups, row, &sorted->main, place);
        if (l->gates.inputs != l->ups.inputs) copy_input(&l->gates, row, &sorted->gate, place);
    }
}

static void narrow_to_expert(const layout *l, bee_factor *factor, int expert) {
    if (!factor->linear.matrix.kernels) return;
    factor->inputs += l->starts[expert] * input_bytes(factor);
    factor->linear = nth_expert(l, factor->linear, expert);
}

// Cut a product over all visits into one for each expert that has any. Returns how many.
static int split_by_expert(const layout *l, const bee_product *whole) {
    int count = 0;
    for (int expert = 0; expert < l->logits.width; expert++) {
        const int first = l->starts[expert], visits = l->starts[expert + 1] - first;
        if (!visits) continue;
        bee_product *product = &l->products[count++];
        *product = *whole;
        product->rows = visits;
        product->out.data = bee_row(whole->out, first);
        narrow_to_expert(l, &product->main, expert);
        narrow_to_expert(l, &product->gate, expert);
    }
    return count;
}

static void sum_rows(const void *job, int begin, int end, int thread) {
    const layout *l = job;
    const bee_experts *op = l->op;
    const bee_floats *floats = l->step->floats;
    const int width = op->out.width;
    for (int row = begin; row < end; row++) {
        float *out = bee_row(op->out, row);
        const float *sum = NULL;
        for (int rank = 0; rank < op->top_k; rank++) {
            const visit *v = &l->visits[row * op->top_k + rank];
            if (v->place < 0) continue;
            floats->scale_add(bee_row(l->routed.narrow.out, v->place), v->weight, sum, out, width);
            sum = out;
        }
        if (!sum) memset(out, 0, width * sizeof(float));
        if (l->shared.narrow.rows) {
            const float share = l->shared_logit.data ? sigmoid(l->shared_logit.data[row]) : 1;
            floats->scale_add(bee_row(l->shared.narrow.out, row), share, out, out, width);
        }
        if (op->residual.data) floats->scale_add(out, 1, bee_row(op->residual, row), out, width);
    }
}

static void run(const void *argument, bee_step *step) {
    const bee_experts *op = argument;
    layout l;
    lay_out(&l, op, step->rows, &step->shared);
    l.step = step;
    bee_prepare(step, &l.x);
    if (op->router_x.width) bee_prepare(step, &l.router_x);
    bee_multiply(step, l.first, l.first_count);
    bee_pool_run_light(step->pool, route_rows, &l, step->rows, 4 * l.logits.width);
    if (bee_pool_abandoned(step->pool)) return;  // The visits may be unwritten.
    sort_visits(&l);
    if (op->streamed) bee_pool_run(step->pool, request_experts, &l, l.logits.width, 16);
    bee_pool_run_light(step->pool, gather_inputs, &l, l.sorted_x.rows, op->x.width / 4);
    bee_multiply(step, l.products, split_by_expert(&l, &l.routed.widen));

    l.routed.hidden.rows = l.starts[l.logits.width];
    bee_prepare(step, &l.routed.hidden);
    int count = split_by_expert(&l, &l.routed.narrow);
    if (l.shared.narrow.rows) {
        bee_prepare(step, &l.shared.hidden);
        l.products[count++] = l.shared.narrow;
    }
    bee_multiply(step, l.products, count);
    bee_pool_run_light(step->pool, sum_rows, &l, step->rows, op->top_k * op->out.width);
}

const bee_op_type bee_experts_type = {.name = "experts", .run = run, .measure = measure};
