// Products with quantised matrices: the loops that feed the tiles, the same for every type.

// An unpacked chunk takes about 20 KB, and so stays in the first-level cache.
#define CHUNK_COLUMNS (LANES > 8 ? 512 : 1024)
// Inputs that pass over the weights together. They should stay in the second-level cache.
#define BATCH_INPUTS 96

typedef void fused_kernel(const fused_job *job);
typedef void tile_kernel(const tile_job *job);

typedef struct {
    const scheme *scheme;
    block_shape shape;
    void (*pack)(const uint8_t *source, size_t stride, size_t blocks, uint8_t *tile);
    fused_kernel *one, *few;  // NULL unless the type is fused.
    void (*unpack)(const uint8_t *tile, size_t blocks, term *terms);
    tile_kernel *const *tiles;  // For 1 to TILE_INPUTS inputs.
} quantised_type;

// No scheme has more terms than 6 for 16 columns.
#define MAX_TERMS(columns) ((columns) / 4 + (columns) / 8)

typedef struct {
    term terms[MAX_TERMS(CHUNK_COLUMNS)];
    floats totals[BATCH_INPUTS][PANELS];
    uint8_t packed[TILE_ROWS * CHUNK_COLUMNS / 32 * 34];  // Q8_0 is the largest.
} workspace;

// A matrix with the sizes that the loops need.
typedef struct {
    const quantised_type *type;
    const uint8_t *data;
    bool in_place;
    size_t rows, blocks, row_bytes;
} layout;

static layout describe(const bee_matrix *matrix) {
    const quantised_type *type = matrix->kernels->details;
    size_t blocks = matrix->columns / type->shape.columns;
    return (layout){type,         matrix->data, !matrix->kernels->pack,
                    matrix->rows, blocks,       blocks * type->shape.bytes};
}

static size_t quantised_packed_bytes(const bee_matrix *matrix) {
    layout m = describe(matrix);
    if (m.in_place) return m.rows * m.row_bytes;
    return round_up(round_up(m.rows, PADDED_ROWS) * m.row_bytes, CACHE_LINE);
}

static size_t quantised_scratch_bytes(size_t columns) { return sizeof(workspace); }

// Pack some blocks of the tile at `row`. Rows that the matrix lacks become zeros.
static void pack_tile(const layout *m, const uint8_t *source, size_t row, size_t block,
                      size_t blocks, uint8_t *tile) {
    size_t bytes = m->type->shape.bytes, rows = m->rows - row;
    source += row * m->row_bytes + block * bytes;
    if (rows >= TILE_ROWS) {
        m->type->pack(source, m->row_bytes, blocks, tile);
        return;
    }
    uint8_t padded[TILE_ROWS][MAX_BLOCK_BYTES] = {0};
    for (; blocks > 0; blocks--, source += bytes, tile += TILE_ROWS * bytes) {
        for (size_t i = 0; i < rows; i++) memcpy(padded[i], source + i * m->row_bytes, bytes);
        m->type->pack(padded[0], MAX_BLOCK_BYTES, 1, tile);
    }
}

static void quantised_pack(const bee_matrix *matrix, const void *source, size_t begin, size_t end) {
    layout m = describe(matrix);
    for (size_t row = begin; row < end; row += TILE_ROWS) {
        pack_tile(&m, source, row, 0, m.blocks, (uint8_t *)m.data + row * m.row_bytes);
    }
}

// How far along the tile at `row` a reader is when it comes to `block`.
static const uint8_t *position(const layout *m, size_t row, size_t block) {
    return m->data + row * m->row_bytes + block * TILE_ROWS * m->type->shape.bytes;
}

// Some blocks of the tile at `row`, packed.
static const uint8_t *packed_chunk(const layout *m, size_t row, size_t block, size_t blocks,
                                   workspace *work) {
    if (!m->in_place) return position(m, row, block);
    pack_tile(m, m->data, row, block, blocks, work->packed);
    return work->packed;
}

static const int8_t *input_at(const layout *m, const int8_t *input, size_t block) {
    scheme s = *m->type->scheme;
    return input + block * m->type->shape.columns / s.block * input_block_bytes(s);
}

typedef struct {
    const int8_t *inputs;
    size_t input_stride, count;  // At most BATCH_INPUTS.
    float *out;
    size_t out_stride;
} batch;

static void store_totals(floats totals[][PANELS], size_t row, size_t end, const batch *b) {
    for (size_t i = 0; i < b->count; i++) {
        float *out = b->out + i * b->out_stride + row;
        if (row + TILE_ROWS <= end) {
            EACH(p, PANELS) store_words(out + p * LANES, (words)totals[i][p]);
        } else {
            memcpy(out, totals[i], (end - row) * sizeof(float));
        }
    }
}

static void run_fused(const layout *m, fused_job job, size_t block, const batch *b) {
    job.inputs = input_at(m, b->inputs, block);
    job.count = b->count;
    job.input_stride = b->input_stride;
    (b->count == 1 ? m->type->one : m->type->few)(&job);
}

// Cut the range into stretches and walk down all of them at once.
static void fused_packed(const layout *m, size_t begin, size_t end, const batch *b,
                         workspace *work) {
    size_t stretch = parts(end - begin, stream_count(b->count) * TILE_ROWS) * TILE_ROWS;
    fused_job job = {.spacing = stretch * m->row_bytes,
                     .blocks = m->blocks,
                     .lead = prefetch_lead(TILE_ROWS * m->type->shape.bytes, b->count),
                     .totals = work->totals};
    // What the kernel's own prefetches pass over. A small model's ranges are short, so it counts.
    for (size_t row = begin; row < end; row += stretch) {
        const uint8_t *start = position(m, row, 0);
        for (ptrdiff_t at = 0; at < job.lead; at += CACHE_LINE) {
            prefetch_lines(start + at, CACHE_LINE, STAGED_PREFETCH);
        }
    }
    for (size_t row = begin; row < begin + stretch; row += TILE_ROWS) {
        job.weights = position(m, row, 0);
        job.tiles = parts(end - row, stretch);
        memset(work->totals, 0, job.tiles * b->count * sizeof *work->totals);
        run_fused(m, job, 0, b);
        for (size_t tile = 0; tile < job.tiles; tile++) {
            store_totals(work->totals + tile * b->count, row + tile * stretch, end, b);
        }
    }
}

// A tile's rows are read side by side, which no hardware foresees, so fetch the next tile whole.
static void fused_in_place(const layout *m, size_t begin, size_t end, const batch *b,
                           workspace *work) {
    size_t chunk = 256 / m->type->shape.columns;
    fused_job job = {.tiles = 1, .totals = work->totals};
    for (size_t row = begin; row < end; row += TILE_ROWS) {
        memset(work->totals, 0, b->count * sizeof *work->totals);
        for (size_t block = 0; block < m->blocks; block += chunk) {
            job.blocks = smaller(chunk, m->blocks - block);
            job.weights = packed_chunk(m, row, block, job.blocks, work);
            job.lead = (intptr_t)position(m, row + TILE_ROWS, block) - (intptr_t)job.weights;
            run_fused(m, job, block, b);
        }
        store_totals(work->totals, row, end, b);
    }
}

static void multiply_chunk(const quantised_type *type, tile_job job, size_t count) {
    for (size_t calls = parts(count, TILE_INPUTS); calls > 0; calls--) {
        // Share the last inputs out evenly: a call with only one or two is slow for each.
        size_t taken = calls == 2 ? parts(count, 2) : smaller(count, TILE_INPUTS);
        type->tiles[taken - 1](&job);
        job.inputs += taken * job.input_stride;
        job.totals += taken;
        count -= taken;
    }
}

// Meanwhile the tiles prefetch the next chunk or, in place, their share of the next tile.
static void unpack_first(const layout *m, size_t begin, size_t end, const batch *b,
                         workspace *work) {
    const quantised_type *type = m->type;
    size_t chunk = smaller(CHUNK_COLUMNS / type->shape.columns, m->blocks);
    size_t lead = m->in_place ? m->blocks : chunk;
    size_t groups = parts(b->count, TILE_INPUTS) * type->shape.columns / type->scheme->group;
    lookahead ahead = {.stride = parts(TILE_ROWS * type->shape.bytes, groups)};
    tile_job job = {.terms = work->terms,
                    .input_stride = b->input_stride,
                    .totals = work->totals,
                    .ahead = &ahead};

    for (size_t row = begin; row < end; row += TILE_ROWS) {
        memset(work->totals, 0, b->count * sizeof *work->totals);
        for (size_t block = 0; block < m->blocks; block += chunk) {
            size_t blocks = smaller(chunk, m->blocks - block);
            type->unpack(packed_chunk(m, row, block, blocks, work), blocks, work->terms);
            ahead.next = position(m, row, block + lead);
            job.blocks = blocks * type->shape.columns / type->scheme->block;
            job.inputs = input_at(m, b->inputs, block);
            multiply_chunk(type, job, b->count);
        }
        store_totals(work->totals, row, end, b);
    }
}

static void quantised_multiply(const bee_matrix *matrix, size_t begin, size_t end,
                               const void *inputs, size_t count, float *out, size_t out_stride,
                               void *scratch) {
    layout m = describe(matrix);
    batch b = {inputs, matrix->kernels->input_bytes(matrix->columns), count, out, out_stride};
    if (begin >= end || !count) return;
    if (count <= FUSED_INPUTS && m.type->one) {
        (m.in_place ? fused_in_place : fused_packed)(&m, begin, end, &b, scratch);
        return;
    }
    for (size_t batches = parts(count, BATCH_INPUTS); batches > 0; batches--) {
        b.count = smaller(round_up(parts(count, batches), TILE_INPUTS), count);
        unpack_first(&m, begin, end, &b, scratch);
        b.inputs += b.count * b.input_stride;
        b.out += b.count * out_stride;
        count -= b.count;
    }
}

// One row of an unpacked block, as floats.
static void read_lane(const term *terms, size_t row, scheme s, float *out) {
    size_t p = row / LANES, lane = row % LANES;
    float scale = ((floats)terms[SCALE_TERM][p])[lane];
    float min_scale = s.mins ? ((floats)terms[MIN_SCALE_TERM][p])[lane] : 0;
    for (int g = 0; g < group_count(s); g++) {
        int factor = factor_count(s) ? (int16_t)terms[factor_term(s, g)][p][lane] : 1;
        int min = s.mins ? (int16_t)(terms[min_term(s, g / 2)][p][lane] >> g % 2 * 16) : 0;
        for (int step = g * group_steps(s); step < (g + 1) * group_steps(s); step++) {
            uint32_t codes = terms[code_term(s, step)][p][lane];
            EACH(i, 4) {
                int8_t value = (int8_t)((codes >> 8 * i) - operand_zero(s));
                const int column = s.transposed ? transposed_column(4 * step + i) : 4 * step + i;
                out[column] = scale * factor * value - min_scale * min;
            }
        }
    }
}

static void quantised_read_row(const bee_matrix *matrix, size_t row, float *out) {
    layout m = describe(matrix);
    block_shape shape = m.type->shape;
    scheme s = *m.type->scheme;
    term terms[MAX_TERMS(256)];
    uint8_t copies[TILE_ROWS * MAX_BLOCK_BYTES];
    for (size_t block = 0; block < m.blocks; block++) {
        if (m.in_place) {  // Fill a tile with this row, so as to touch no other.
            const uint8_t *source = m.data + row * m.row_bytes + block * shape.bytes;
            m.type->pack(source, 0, 1, copies);
        }
        m.type->unpack(m.in_place ? copies : position(&m, row - row % TILE_ROWS, block), 1, terms);
        for (size_t part = 0; part < shape.columns / s.block; part++, out += s.block) {
            read_lane(terms + part * term_count(s), row % TILE_ROWS, s, out);
        }
    }
}
