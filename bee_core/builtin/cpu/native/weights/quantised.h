// Products with quantised matrices: the loops that feed the tiles, the same for every type.

// An unpacked chunk takes about 20 KB, and so stays in the first-level cache.
#define CHUNK_COLUMNS (LANES > 8 ? 512 : 1024)
// Inputs that pass over the weights together. They should stay in the second-level cache.
#define BATCH_INPUTS 96
#ifndef TUNEA
#define TUNEA 4
#endif

typedef void tile_kernel(tile_job *job);

typedef struct {
    const scheme *scheme;
    block_shape shape;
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

static void quantised_pack(const bee_matrix *matrix, const void *source, size_t begin, size_t end) {
    layout m = describe(matrix);
    for (size_t row = begin; row < end; row += TILE_ROWS) {
        pack_tile((const uint8_t *)source + row * m.row_bytes, m.row_bytes, m.rows - row, m.blocks,
                  m.type->shape, (uint8_t *)m.data + row * m.row_bytes);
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
    const uint8_t *source = m->data + row * m->row_bytes + block * m->type->shape.bytes;
    pack_tile(source, m->row_bytes, m->rows - row, blocks, m->type->shape, work->packed);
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

// Cut the range into STREAMS stretches and walk down all of them at once.
static void one_input_packed(const layout *m, size_t begin, size_t end, const int8_t *input,
                             float *out, workspace *work) {
    size_t stretch = round_up(end - begin, STREAMS * TILE_ROWS) / STREAMS;
    // Prefetching too far ahead is slower, but decoders skip about within a block.
    ptrdiff_t lead = 320 + TILE_ROWS * m->type->shape.bytes * TUNEA / 8;
    for (size_t row = begin; row < begin + stretch; row += TILE_ROWS) {
        const uint8_t *weights = position(m, row, 0);
        size_t tiles = (end - row + stretch - 1) / stretch;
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

// The tile at `row` times up to BATCH_INPUTS inputs, into `work->totals`.
static void multiply_tile(const layout *m, size_t row, const int8_t *inputs, size_t input_stride,
                          size_t count, workspace *work) {
    const quantised_type *type = m->type;
    size_t chunk = CHUNK_COLUMNS / value_bytes(*type->scheme) / type->shape.columns;
    size_t calls = (count + TILE_INPUTS - 1) / TILE_INPUTS;
    // All the calls on one chunk together prefetch one chunk.
    size_t prefetches =
        calls * type->shape.columns / type->scheme->group * prefetches_per_group(*type->scheme);
    size_t stride = (TILE_ROWS * type->shape.bytes + prefetches - 1) / prefetches;

    memset(work->totals, 0, count * sizeof *work->totals);
    for (size_t block = 0; block < m->blocks; block += chunk) {
        size_t blocks = smaller(chunk, m->blocks - block);
        type->unpack(packed_chunk(m, row, block, blocks, work), blocks, work->terms);
        size_t lead = m->in_place ? m->blocks : smaller(chunk, m->blocks);
        tile_job job = {.terms = work->terms,
                        .blocks = blocks * type->shape.columns / type->scheme->block,
                        .inputs = input_at(m, inputs, block),
                        .input_stride = input_stride,
                        .totals = work->totals,
                        .ahead = {position(m, row, block + lead), stride}};
        // Share the inputs out evenly: a call with only one or two is slow for each.
        for (size_t left = count, call = calls; call > 0; call--) {
            size_t taken = left >= 2 * TILE_INPUTS ? TILE_INPUTS : (left + call - 1) / call;
            type->tiles[taken - 1](&job);
            job.inputs += taken * input_stride;
            job.totals += taken;
            left -= taken;
        }
    }
}

static void quantised_multiply(const bee_matrix *matrix, size_t begin, size_t end,
                               const void *inputs, size_t count, float *out, size_t out_stride,
                               void *scratch) {
    layout m = describe(matrix);
    workspace *work = scratch;
    if (count == 1 && m.type->single) {
        (m.in_place ? one_input_in_place : one_input_packed)(&m, begin, end, inputs, out, work);
        return;
    }
    size_t input_stride = matrix->kernels->input_bytes(matrix->columns);
    size_t batches = (count + BATCH_INPUTS - 1) / BATCH_INPUTS;
    for (size_t first = 0; batches > 0; batches--) {
        size_t left = count - first;
        size_t batch = smaller(round_up((left + batches - 1) / batches, TILE_INPUTS), left);
        for (size_t row = begin; row < end; row += TILE_ROWS) {
            multiply_tile(&m, row, (const int8_t *)inputs + first * input_stride, input_stride,
                          batch, work);
            for (size_t i = 0; i < batch; i++) {
                store_tile(work->totals[i], row, end, out + (first + i) * out_stride);
            }
        }
        first += batch;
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
            if (is_wide(s)) codes |= terms[code_term(s, step) + 1][p][lane] << 8;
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
    term terms[MAX_TERMS(2 * 256)];
    uint8_t copies[TILE_ROWS * MAX_BLOCK_BYTES];
    for (size_t block = 0; block < m.blocks; block++) {
        if (m.in_place) {  // Fill a tile with this row, so as to touch no other.
            const uint8_t *source = m.data + row * m.row_bytes + block * shape.bytes;
            pack_tile(source, 0, TILE_ROWS, 1, shape, copies);
        }
        m.type->unpack(m.in_place ? copies : position(&m, row - row % TILE_ROWS, block), 1, terms);
        for (size_t part = 0; part < shape.columns / s.block; part++, out += s.block) {
            read_lane(terms + part * term_count(s), row % TILE_ROWS, s, out);
        }
    }
}
