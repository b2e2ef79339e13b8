// Products with quantised matrices: the loops that feed the tiles, the same for every type.

// An unpacked chunk takes about 20 KB, and so stays in the first-level cache.
#define CHUNK_COLUMNS (LANES > 8 ? 512 : 1024)
// Inputs that pass over the weights together. They should stay in the second-level cache.
#define BATCH_INPUTS 96
// Up to this many inputs, memory sets the pace rather than arithmetic.
#define FEW_INPUTS (PAIR_SUMS ? 4 : 16)
#define FEW_COLUMNS 256

typedef void tile_kernel(const tile_job *job);

typedef struct {
    const scheme *scheme;
    block_shape shape;
    void (*pack)(const uint8_t *source, size_t stride, size_t blocks, uint8_t *tile);
    void (*single)(const single_job *job);  // May be NULL.
    void (*unpack)(const uint8_t *tile, size_t blocks, term *terms);
    tile_kernel *const *tiles;  // For 1 to TILE_INPUTS inputs.
} quantised_type;

// The scheme with the smallest blocks has the most terms: 5 for 16 columns.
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

INLINE void store_tile(const floats totals[PANELS], size_t row, size_t end, float *out) {
    if (row + TILE_ROWS <= end) {
        EACH(p, PANELS) store_words(out + row + p * LANES, (words)totals[p]);
    } else {
        memcpy(out + row, totals, (end - row) * sizeof(float));
    }
}

INLINE size_t stretch_rows(size_t begin, size_t end) {
    return parts(end - begin, STREAMS * TILE_ROWS) * TILE_ROWS;
}

// Cut the range into STREAMS stretches and walk down all of them at once.
static void one_input_packed(const layout *m, size_t begin, size_t end, const int8_t *input,
                             float *out, workspace *work) {
    size_t stretch = stretch_rows(begin, end);
    // Prefetching too far ahead is slower, but decoders skip about within a block.
    ptrdiff_t lead = 320 + TILE_ROWS * m->type->shape.bytes / 2;
    for (size_t row = begin; row < begin + stretch; row += TILE_ROWS) {
        const uint8_t *weights = position(m, row, 0);
        size_t tiles = parts(end - row, stretch);
        memset(work->totals, 0, STREAMS * sizeof *work->totals);
        m->type->single(&(single_job){weights, tiles, stretch * m->row_bytes, m->blocks,
                                      lead, input, work->totals});
        for (size_t i = 0; i < tiles; i++) store_tile(work->totals[i], row + i * stretch, end, out);
    }
}

// A tile's rows are read side by side, which no hardware foresees, so fetch the next tile whole.
static void one_input_in_place(const layout *m, size_t begin, size_t end, const int8_t *input,
                               float *out, workspace *work) {
    size_t chunk = 256 / m->type->shape.columns;
    for (size_t row = begin; row < end; row += TILE_ROWS) {
        memset(work->totals, 0, sizeof *work->totals);
        for (size_t block = 0; block < m->blocks; block += chunk) {
            size_t blocks = smaller(chunk, m->blocks - block);
            const uint8_t *weights = packed_chunk(m, row, block, blocks, work);
            ptrdiff_t lead = (intptr_t)position(m, row + TILE_ROWS, block) - (intptr_t)weights;
            m->type->single(&(single_job){weights, 1, 0, blocks, lead, input_at(m, input, block),
                                          work->totals});
        }
        store_tile(work->totals[0], row, end, out);
    }
}

typedef struct {
    const int8_t *inputs;
    size_t input_stride, count;  // At most BATCH_INPUTS.
    float *out;
    size_t out_stride;
} batch;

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

// A few inputs still wait for memory, so their range too is cut into stretches, which take turns
// chunk by chunk. Meanwhile the tiles prefetch each stretch's next chunk or, in place, next tile.
static void many_inputs(const layout *m, size_t begin, size_t end, batch b, workspace *work) {
    const quantised_type *type = m->type;
    bool few = b.count <= FEW_INPUTS;
    size_t stretch = few ? stretch_rows(begin, end) : round_up(end - begin, TILE_ROWS);
    size_t chunk = smaller((few ? FEW_COLUMNS : CHUNK_COLUMNS) / type->shape.columns, m->blocks);
    size_t lead = m->in_place ? m->blocks : chunk;
    size_t groups = parts(b.count, TILE_INPUTS) * type->shape.columns / type->scheme->group;

    for (size_t row = begin; row < begin + stretch; row += TILE_ROWS) {
        size_t tiles = parts(end - row, stretch);
        lookahead ahead = {.stride = parts(TILE_ROWS * type->shape.bytes, groups * tiles),
                           .spacing = tiles > 1 ? stretch * m->row_bytes : 0};
        memset(work->totals, 0, tiles * b.count * sizeof *work->totals);
        for (size_t block = 0; block < m->blocks; block += chunk) {
            size_t blocks = smaller(chunk, m->blocks - block);
            ahead.next = position(m, row, block + lead);
            tile_job job = {work->terms, blocks * type->shape.columns / type->scheme->block,
                            input_at(m, b.inputs, block), b.input_stride, work->totals, &ahead};
            for (size_t tile = 0; tile < tiles; tile++, job.totals += b.count) {
                const uint8_t *packed = packed_chunk(m, row + tile * stretch, block, blocks, work);
                type->unpack(packed, blocks, work->terms);
                multiply_chunk(type, job, b.count);
            }
        }
        for (size_t tile = 0; tile < tiles; tile++) {
            for (size_t i = 0; i < b.count; i++) {
                store_tile(work->totals[tile * b.count + i], row + tile * stretch, end,
                           b.out + i * b.out_stride);
            }
        }
    }
}

static void quantised_multiply(const bee_matrix *matrix, size_t begin, size_t end,
                               const void *inputs, size_t count, float *out, size_t out_stride,
                               void *scratch) {
    layout m = describe(matrix);
    if (count == 1 && m.type->single) {
        (m.in_place ? one_input_in_place : one_input_packed)(&m, begin, end, inputs, out, scratch);
        return;
    }
    batch b = {inputs, matrix->kernels->input_bytes(matrix->columns), 0, out, out_stride};
    for (size_t batches = parts(count, BATCH_INPUTS); batches > 0; batches--) {
        b.count = smaller(round_up(parts(count, batches), TILE_INPUTS), count);
        many_inputs(&m, begin, end, b, scratch);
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
                *out++ = scale * factor * value - min_scale * min;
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
