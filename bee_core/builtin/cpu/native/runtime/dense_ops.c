#include "dense_ops.h"

typedef struct {
    bee_input x;
    bee_product products[BEE_MAX_FORMS];
} matmul_layout;

static void lay_out_matmul(matmul_layout *layout, const bee_matmul *op, int rows,
                           bee_arena *shared) {
    layout->x = (bee_input){.x = op->x, .rows = rows};
    for (int i = 0; i < op->count; i++) {
        layout->products[i] = (bee_product){
            .main = bee_factor_of(op->linears[i], &layout->x, shared),
            .rows = rows,
            .out = op->outs[i],
            .residual = op->residual,
        };
    }
}

static void measure_matmul(const void *argument, int rows, bee_arena *shared, bee_arena *local) {
    const bee_matmul *op = argument;
    matmul_layout layout;
    lay_out_matmul(&layout, op, rows, shared);
    for (int i = 0; i < op->count; i++) bee_measure_product(&layout.products[i], rows, local);
}

static void run_matmul(const void *argument, bee_step *step) {
    const bee_matmul *op = argument;
    matmul_layout layout;
    lay_out_matmul(&layout, op, step->rows, &step->shared);
    bee_prepare(step, &layout.x);
    bee_multiply(step, layout.products, op->count);
}

void bee_lay_out_mlp(bee_mlp_stages *stages, const bee_mlp *mlp, bee_input *x, bee_value out,
                     bee_arena *shared) {
    const int width = mlp->up.matrix.rows;
    const bee_value hidden = {bee_take(shared, (size_t)x->rows * width, sizeof(float)), width};
    stages->hidden = (bee_input){.x = hidden, .rows = x->rows};
    stages->widen = (bee_product){
        .main = bee_factor_of(mlp->up, x, shared),
        .rows = x->rows,
        .activated = true,
        .activation = mlp->activation,
        .out = hidden,
    };
    stages->widen.gate = bee_factor_of(mlp->gate, x, shared);
    stages->narrow = (bee_product){
        .main = bee_factor_of(mlp->down, &stages->hidden, shared),
        .rows = x->rows,
        .out = out,
    };
}

void bee_measure_mlp(const bee_mlp_stages *stages, bee_arena *local) {
    bee_measure_product(&stages->widen, stages->widen.rows, local);
    bee_measure_product(&stages->narrow, stages->narrow.rows, local);
}

static void measure_feed_forward(const void *argument, int rows, bee_arena *shared,
                                 bee_arena *local) {
    const bee_feed_forward *op = argument;
    bee_mlp_stages stages;
    bee_lay_out_mlp(&stages, &op->mlp, &(bee_input){.x = op->x, .rows = rows}, op->out, shared);
    bee_measure_mlp(&stages, local);
}

static void run_feed_forward(const void *argument, bee_step *step) {
    const bee_feed_forward *op = argument;
    bee_input x = {.x = op->x, .rows = step->rows};
    bee_mlp_stages stages;
    bee_lay_out_mlp(&stages, &op->mlp, &x, op->out, &step->shared);
    stages.narrow.residual = op->residual;
    bee_prepare(step, &x);
    bee_multiply(step, &stages.widen, 1);
    bee_prepare(step, &stages.hidden);
    bee_multiply(step, &stages.narrow, 1);
}

const bee_op_type bee_matmul_type = {
    .name = "matmul", .run = run_matmul, .measure = measure_matmul};
const bee_op_type bee_feed_forward_type = {
    .name = "feed_forward", .run = run_feed_forward, .measure = measure_feed_forward};
