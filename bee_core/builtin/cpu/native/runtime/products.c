#include "products.h"

enum {
    MIN_UNIT_ROWS = 16,
    // An activated piece passes through two tiles of this many floats. Narrower ones would have
    // the kernels read a long batch's inputs too often.
    TILE_FLOATS = 128 * 1024,
    // Multiply-adds in a piece: some milliseconds, so that an interrupt is soon seen.
    PIECE_WORK = 512 * 1024 * 1024,
};

bee_factor bee_factor_of(bee_linear linear, bee_input *input, bee_arena *shared) {
    const bee_weight_kernels *kernels = linear.matrix.kernels;
    if (!kernels) return (bee_factor){0};
    int form = 0;
    while (form < input->form_count &&
           input->kernels[form]->input_format != kernels->input_format) {
        form++;
    }
    if (form == input->form_count) {
        input->form_count++;
        input->kernels[form] = kernels;
        input->forms[form] = bee_take(shared, input->rows, kernels->input_bytes(input->x.width));
    }
    return (bee_factor){linear, input->forms[form]};
}

static void prepare_rows(const void *job, int begin, int end, int thread) {
    const bee_input *input = job;
    for (int form = 0; form < input->form_count; form++) {
        const bee_weight_kernels *kernels = input->kernels[form];
        const size_t bytes = kernels->input_bytes(input->x.width);
        for (int row = begin; row < end; row++) {
            kernels->prepare(bee_row(input->x, row), input->x.width,
                             input->forms[form] + row * bytes);
        }
    }
}

void bee_prepare(const bee_step *step, const bee_input *input) {
    bee_pool_run_light(step->pool, prepare_rows, input, input->rows, input->x.width);
}

// Threads take a product's output rows in multiples of this.
static int unit_rows(const bee_product *product) {
    const bee_weight_kernels *gate = product->gate.linear.matrix.kernels;
    const int rows = bee_max(product->main.linear.matrix.kernels->tile_rows, MIN_UNIT_ROWS);
    return gate ? bee_max(rows, gate->tile_rows) : rows;
}

static size_t tile_floats(const bee_product *product, int rows) {
    return product->activated ? bee_max(TILE_FLOATS, rows * unit_rows(product)) : 0;
}

static size_t scratch_bytes(const bee_factor *factor) {
    const bee_matrix *matrix = &factor->linear.matrix;
    return matrix->kernels ? matrix->kernels->scratch_bytes(matrix->columns) : 0;
}

void bee_measure_product(const bee_product *product, int rows, bee_arena *local) {
    const size_t main = scratch_bytes(&product->main), gate = scratch_bytes(&product->gate);
    bee_arena needs = {0};
    bee_take(&needs, tile_floats(product, rows), sizeof(float));
    bee_take(&needs, tile_floats(product, rows), sizeof(float));
    bee_take(&needs, main > gate ? main : gate, 1);
    if (needs.used > local->used) local->used = needs.used;
}

typedef struct {
    const bee_step *step;
    const bee_product *product;
    int begin, end;  // Output rows of the matrix, which are columns of `out`.
} piece;

// `out.data` is where the piece's first column goes.
static void apply(const piece *p, const bee_factor *factor, bee_value out, void *scratch) {
    const bee_matrix *matrix = &factor->linear.matrix;
    matrix->kernels->multiply(matrix, p->begin, p->end, factor->inputs, p->product->rows,
                              out.data - p->begin, out.width, scratch);
    for (int row = 0; factor->linear.bias && row < p->product->rows; row++) {
        float *sums = bee_row(out, row);
        p->step->floats->scale_add(sums, 1, factor->linear.bias + p->begin, sums,
                                   p->end - p->begin);
    }
}

static void run_plain(const piece *p, bee_arena local) {
    const bee_product *product = p->product;
    const bee_value out = {product->out.data + p->begin, product->out.width};
    apply(p, &product->main, out, local.base);
    for (int row = 0; product->residual.data && row < product->rows; row++) {
        const float *residual = bee_row(product->residual, row) + p->begin;
        float *sums = bee_row(out, row);
        p->step->floats->scale_add(sums, 1, residual, sums, p->end - p->begin);
    }
}

static void run_activated(const piece *whole, bee_arena local) {
    const bee_product *product = whole->product;
    const bool gated = product->gate.linear.matrix.kernels;
    const size_t floats = tile_floats(product, product->rows);
    float *main_tile = bee_take(&local, floats, sizeof(float));
    float *gate_tile = bee_take(&local, floats, sizeof(float));
    void *scratch = bee_take(&local, 0, 1);
    const int longest = floats / product->rows / unit_rows(product) * unit_rows(product);
    for (piece p = *whole; p.begin < whole->end; p.begin = p.end) {
        p.end = bee_min(p.begin + longest, whole->end);
        const bee_value main = {main_tile, p.end - p.begin}, gate = {gate_tile, main.width};
        if (gated) apply(&p, &product->gate, gate, scratch);
        apply(&p, &product->main, main, scratch);
        for (int row = 0; row < product->rows; row++) {
            p.step->floats->activate(product->activation, bee_row(gated ? gate : main, row),
                                     gated ? bee_row(main, row) : NULL,
                                     bee_row(product->out, row) + p.begin, main.width);
        }
    }
}

typedef struct {
    const bee_step *step;
    const bee_product *products;
    int count;
} product_job;

static void multiply_units(const void *argument, int begin, int end, int thread) {
    const product_job *job = argument;
    for (const bee_product *product = job->products; product < job->products + job->count;
         product++) {
        if (product->first_unit >= end) break;
        const int unit = unit_rows(product), outputs = product->main.linear.matrix.rows;
        const piece p = {job->step, product, bee_max(begin - product->first_unit, 0) * unit,
                         bee_min((end - product->first_unit) * unit, outputs)};
        if (p.begin >= p.end) continue;
        (product->activated ? run_activated : run_plain)(&p, bee_local(job->step, thread));
    }
}

void bee_multiply(const bee_step *step, bee_product *products, int count) {
    int units = 0;
    size_t unit_work = 1;
    for (bee_product *product = products; product < products + count; product++) {
        const bee_matrix *matrix = &product->main.linear.matrix;
        const size_t work = unit_rows(product) * matrix->columns * product->rows;
        if (work > unit_work) unit_work = work;
        product->first_unit = units;
        units += bee_parts(matrix->rows, unit_rows(product));
    }
    const int longest = bee_max(PIECE_WORK / unit_work, 4);
    bee_pool_run(step->pool, multiply_units, &(product_job){step, products, count}, units, longest);
}
