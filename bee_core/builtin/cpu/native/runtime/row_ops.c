#include "row_ops.h"

#include <math.h>
#include <string.h>

typedef void row_function(const void *op, const bee_step *step, int row);

typedef struct {
    row_function *function;
    const void *op;
    const bee_step *step;
} row_job;

static void row_task(const void *argument, int begin, int end, int thread) {
    const row_job *job = argument;
    for (int row = begin; row < end; row++) job->function(job->op, job->step, row);
}

static void each_row(row_function *function, const void *op, const bee_step *step, int floats) {
    bee_pool_run_light(step->pool, row_task, &(row_job){function, op, step}, step->rows, floats);
}

static void embed_row(const void *argument, const bee_step *step, int row) {
    const bee_embed *op = argument;
    const int token = step->batch->tokens[row] < 0 ? op->placeholder : step->batch->tokens[row];
    if (token >= 0) op->table.kernels->read_row(&op->table, token, bee_row(op->out, row));
}

static void norm_row(const void *argument, const bee_step *step, int row) {
    const bee_norm *op = argument;
    float *out = bee_row(op->out, row);
    step->floats->norm(bee_row(op->x, row), op->weight, op->epsilon, op->centred, out, op->x.width);
    if (op->bias) step->floats->scale_add(out, 1, op->bias, out, op->x.width);
    if (op->residual.data) {
        step->floats->scale_add(out, 1, bee_row(op->residual, row), out, op->x.width);
    }
}

static void elementwise_row(const void *argument, const bee_step *step, int row) {
    const bee_elementwise *op = argument;
    step->floats->activate(op->function, bee_row(op->x, row), bee_row(op->y, row),
                           bee_row(op->out, row), op->x.width);
}

static void hadamard_row(const void *argument, const bee_step *step, int row) {
    const bee_hadamard *op = argument;
    const float *x = bee_row(op->x, row);
    float *out = bee_row(op->out, row);
    if (op->order) {
        for (int i = 0; i < op->x.width; i++) out[i] = x[op->order[i]];
    } else {
        memcpy(out, x, op->x.width * sizeof(float));
    }
    for (int at = 0; at < op->x.width; at += op->size) {
        step->floats->hadamard(out + at, op->signs_before + at, op->signs_after + at, op->size,
                               op->size);
    }
}

static void convolve_row(const void *argument, const bee_step *step, int row) {
    const bee_convolve *op = argument;
    const int width = op->x.width, groups = width / op->size;
    float *out = bee_row(op->out, row);
    for (int i = 0; i < width; i++) out[i] = op->residual.data ? bee_row(op->residual, row)[i] : 0;
    for (int back = 0; back < op->taps && back <= step->batch->depths[row]; back++) {
        const float *x = bee_row(op->x, row - back), *base = op->base + back * width;
        for (int group = 0; group < groups; group++) {
            const float dynamic = bee_row(op->dynamic, row)[back * groups + group];
            for (int i = group * op->size; i < (group + 1) * op->size; i++) {
                out[i] += (base[i] + dynamic) * x[i];
            }
        }
    }
}

static void copy_row(const void *argument, const bee_step *step, int row) {
    const bee_copy *op = argument;
    memcpy(bee_row(op->out, row), bee_row(op->x, row), op->columns * sizeof(float));
}

static void angles_row(const void *argument, const bee_step *step, int row) {
    const bee_angles *op = argument;
    const int pairs = op->out.width / 2;
    float *out = bee_row(op->out, row);
    for (int pair = 0; pair < pairs; pair++) {
        const float coordinate = step->batch->coordinates[3 * row + op->axes[pair]];
        const float angle = coordinate * op->frequencies[pair];
        out[pair] = cosf(angle) * op->magnitude;
        out[pairs + pair] = sinf(angle) * op->magnitude;
    }
}

static void custom_row(const void *argument, const bee_step *step, int row) {
    const bee_custom *op = argument;
    const float *inputs[op->input_count + 1];
    for (int i = 0; i < op->input_count; i++) inputs[i] = bee_row(op->inputs[i], row);
    op->kernel(inputs, bee_row(op->out, row));
}

static void run_embed(const void *op, bee_step *step) {
    each_row(embed_row, op, step, ((const bee_embed *)op)->out.width);
}

static void run_norm(const void *op, bee_step *step) {
    each_row(norm_row, op, step, ((const bee_norm *)op)->x.width);
}

static void run_copy(const void *op, bee_step *step) {
    each_row(copy_row, op, step, ((const bee_copy *)op)->columns);
}

static void run_elementwise(const void *op, bee_step *step) {
    each_row(elementwise_row, op, step, ((const bee_elementwise *)op)->x.width);
}

static void run_convolve(const void *op, bee_step *step) {
    each_row(convolve_row, op, step, ((const bee_convolve *)op)->x.width);
}

static void run_hadamard(const void *op, bee_step *step) {
    each_row(hadamard_row, op, step, ((const bee_hadamard *)op)->x.width);
}

static void run_compact(const void *op, bee_step *step) {
    const bee_value x = ((const bee_compact *)op)->x;
    for (int row = 0; row < step->rows; row++) {
        const int source = step->batch->wanted[row];
        if (source != row) memcpy(bee_row(x, row), bee_row(x, source), x.width * sizeof(float));
    }
}

static void run_angles(const void *op, bee_step *step) {
    each_row(angles_row, op, step, ((const bee_angles *)op)->out.width);
}

static void run_custom(const void *argument, bee_step *step) {
    const bee_custom *op = argument;
    if (op->kernel) {
        each_row(custom_row, op, step, op->out.width);
    } else {
        op->reference(op->context, step->rows);
    }
}

const bee_op_type bee_embed_type = {.name = "embed", .run = run_embed};
const bee_op_type bee_norm_type = {.name = "norm", .run = run_norm};
const bee_op_type bee_elementwise_type = {.name = "elementwise", .run = run_elementwise};
const bee_op_type bee_hadamard_type = {.name = "hadamard", .run = run_hadamard};
const bee_op_type bee_convolve_type = {.name = "convolve", .run = run_convolve};
const bee_op_type bee_copy_type = {.name = "copy", .run = run_copy};
const bee_op_type bee_compact_type = {.name = "select", .run = run_compact};
const bee_op_type bee_angles_type = {.name = "angles", .run = run_angles};
const bee_op_type bee_custom_type = {.name = "custom", .run = run_custom};
