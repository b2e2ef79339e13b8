// Products with matrices of floats, which are always read in place, by float inputs.
//
// Here lanes run along the columns. An output is the sum, in a fixed order, of one vector that took
// its columns in order, so it does not depend on the tile. Prepared inputs end in zeros.
//
// A tile's rows come from stretches of the range that lie far apart, so that memory is read through
// several streams. The tiles that share those rows prefetch the following ones between them.

#define FLOAT_ROWS (REGISTERS / 4)
#define FLOAT_INPUTS 4
#define WIDEN_INPUTS 12  // From this many, widening the weights once beats widening in every tile.
// Of inputs that pass over the weights together. CPUs with AVX-512 have the larger caches.
#define FLOAT_BATCH_BYTES ((LANES > 8 ? 448 : 192) * 1024)

// A tile has three inputs, or four with fewer rows where threes would leave two pairs.
INLINE size_t float_tile_inputs(size_t count) { return count == 4 || count == 8 ? 4 : 3; }
INLINE int float_tile_rows(size_t inputs) { return inputs == 4 ? FLOAT_ROWS * 3 / 4 : FLOAT_ROWS; }

typedef floats loader(const uint8_t *source);

INLINE floats load_f32(const uint8_t *source) { return (floats)load_words(source); }
INLINE floats load_f16(const uint8_t *source) { return load_halves(source); }
INLINE floats load_bf16(const uint8_t *source) { return (floats)(widen_shorts(source) << 16); }

INLINE floats load_f8_e4m3(const uint8_t *source) {
    words lanes = widen_bytes(source);
    floats magnitude = choose((lanes & 0x7f) == 0x7f, splat_float(__builtin_nanf("")), e4m3(lanes));
    return (floats)((words)magnitude | lanes >> 7 << 31);
}

// The last `count` values of a row, then zeros.
INLINE floats load_tail(const uint8_t *source, size_t count, loader load, size_t value_bytes) {
    uint8_t padded[VECTOR_BYTES] = {0};
    memcpy(padded, source, count * value_bytes);
    return load(padded);
}

// Leaves the sum of vector i's lanes in the array's float i. Each is the same tree of additions.
INLINE void sum_lanes(floats vectors[], int count) {
    EACH(level, __builtin_ctz(LANES)) {
        const int left = parts(count, 1 << level);
        EACH(i, (left + 1) / 2) {
            vectors[i] = add_neighbours(vectors[2 * i], vectors[smaller(2 * i + 1, left - 1)]);
        }
    }
}

static size_t float_input_bytes(size_t columns) {
    return round_up(columns * sizeof(float), CACHE_LINE) | CACHE_LINE;
}

static void float_prepare(const float *row, size_t columns, void *prepared) {
    memcpy(prepared, row, columns * sizeof(float));
    memset((float *)prepared + columns, 0, float_input_bytes(columns) - columns * sizeof(float));
}

static size_t float_scratch_bytes(size_t columns) {
    return round_up(FLOAT_ROWS * columns * sizeof(float), CACHE_LINE);
}

typedef struct {
    const uint8_t *weights;
    size_t rows, spacing;  // At most a tile's, so many bytes apart.
    size_t columns;
    const float *inputs;
    size_t input_stride;
    float *out;
    size_t out_stride, out_spacing;  // Between inputs, and between rows.
    size_t lead, lead_step;  // How far along each row to prefetch: at first, and for each vector.
} float_job;

typedef void float_kernel(const float_job *job);

typedef struct {
    size_t value_bytes;
    bool worth_widening;
    float_kernel *tiles[FLOAT_INPUTS];  // For 1 to FLOAT_INPUTS inputs.
} float_type;

INLINE void multiply_floats(const float_job *job, int count, loader load, size_t value_bytes) {
    size_t columns = job->columns, column = 0, lead = job->lead;
    const int tile_rows = float_tile_rows(count);
    const uint8_t *rows[FLOAT_ROWS];  // The last is repeated to fill the tile.
    EACH(r, tile_rows) rows[r] = job->weights + smaller(r, job->rows - 1) * job->spacing;
    const floats *inputs[FLOAT_INPUTS];
    EACH(i, count) inputs[i] = (const floats *)(job->inputs + i * job->input_stride);

    floats sums[FLOAT_ROWS][FLOAT_INPUTS] = {0};
    for (; column + LANES <= columns; column += LANES, lead += job->lead_step) {
        if (job->lead_step) EACH(r, tile_rows) __builtin_prefetch(rows[r] + lead, 0, 2);
        // In the order that keeps only the tile's shorter side in registers.
        const bool by_input = count > tile_rows;
        const int longer = by_input ? count : tile_rows, shorter = by_input ? tile_rows : count;
        EACH(outer, longer) EACH(inner, shorter) {
            const int r = by_input ? inner : outer, i = by_input ? outer : inner;
            floats weights = load(rows[r] + column * value_bytes);
            if (REGISTERS > 16) SETTLE(weights);  // Or it is loaded again for each input.
            sums[r][i] = multiply_add(weights, inputs[i][column / LANES], sums[r][i]);
        }
    }
    floats totals[FLOAT_ROWS * FLOAT_INPUTS];  // A copy, so that `sums` may live in registers.
    EACH(r, tile_rows) EACH(i, count) totals[r * count + i] = sums[r][i];
    const size_t rows_with_tails = column < columns ? job->rows : 0;
    ROLLED for (size_t r = 0; r < rows_with_tails; r++) {
        const uint8_t *source = job->weights + r * job->spacing + column * value_bytes;
        floats weights = load_tail(source, columns - column, load, value_bytes);
        floats *total = totals + r * count;
        EACH(i, count) total[i] = multiply_add(weights, inputs[i][column / LANES], total[i]);
    }
    sum_lanes(totals, tile_rows * count);
    ROLLED for (size_t r = 0; r < job->rows; r++) {
        float *out = job->out + r * job->out_spacing;
        EACH(i, count) out[i * job->out_stride] = ((const float *)totals)[r * count + i];
    }
}

static size_t float_packed_bytes(const bee_matrix *matrix) {
    const float_type *type = matrix->kernels->details;
    return matrix->rows * matrix->columns * type->value_bytes;
}

static const float_type f32_type;  // Filled in by kernels.h.

static void multiply_float_rows(const float_type *type, float_job job, size_t count,
                                size_t tile_inputs) {
    job.lead_step = parts(job.lead_step, parts(count, tile_inputs));
    for (size_t calls = parts(count, tile_inputs); calls > 0; calls--) {
        size_t taken = smaller(calls == 2 ? parts(count, 2) : tile_inputs, count);
        type->tiles[taken - 1](&job);
        job.inputs += taken * job.input_stride;
        job.out += taken * job.out_stride;
        job.lead += job.columns / LANES * job.lead_step;
        count -= taken;
    }
}

static void float_multiply(const bee_matrix *matrix, size_t begin, size_t end, const void *inputs,
                           size_t count, float *out, size_t out_stride, void *scratch) {
    const float_type *type = matrix->kernels->details;
    size_t columns = matrix->columns, input_stride = float_input_bytes(columns) / sizeof(float);
    size_t tile_inputs = float_tile_inputs(count), row_bytes = columns * type->value_bytes;
    size_t batch = round_up(FLOAT_BATCH_BYTES / float_input_bytes(columns) + 16, tile_inputs);
    size_t stretch = parts(end - begin, float_tile_rows(tile_inputs));
    bool widen = type->worth_widening && count >= WIDEN_INPUTS;
    for (size_t first = 0; first < count; first += batch) {
        for (size_t row = begin; row < begin + stretch; row++) {
            const uint8_t *stored = (const uint8_t *)matrix->data + row * row_bytes;
            float_job job = {.weights = widen ? scratch : stored,
                             .rows = parts(end - row, stretch),
                             .spacing = widen ? columns * sizeof(float) : stretch * row_bytes,
                             .columns = columns,
                             .inputs = (const float *)inputs + first * input_stride,
                             .input_stride = input_stride,
                             .out = out + first * out_stride + row,
                             .out_stride = out_stride,
                             .out_spacing = stretch,
                             .lead = widen ? 0 : row_bytes,
                             .lead_step = widen ? 0 : LANES * type->value_bytes};
            for (size_t r = 0; widen && r < job.rows; r++) {
                float *wide = (float *)scratch + r * columns;
                matrix->kernels->read_row(matrix, row + r * stretch, wide);
            }
            multiply_float_rows(widen ? &f32_type : type, job, smaller(count - first, batch),
                                tile_inputs);
        }
    }
}

INLINE void read_floats(const bee_matrix *matrix, size_t row, float *out, loader load,
                        size_t value_bytes) {
    size_t columns = matrix->columns, column = 0;
    const uint8_t *source = (const uint8_t *)matrix->data + row * columns * value_bytes;
    for (; column + LANES <= columns; column += LANES) {
        floats values = load(source + column * value_bytes);
        memcpy(out + column, &values, sizeof values);
    }
    floats tail = load_tail(source + column * value_bytes, columns - column, load, value_bytes);
    memcpy(out + column, &tail, (columns - column) * sizeof(float));
}
