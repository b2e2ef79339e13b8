// Attention over one block. floats.h says what each kernel computes.
//
// Scoring and accumulating are the same product, out[query][column] = sum over steps of
// in[query][step] * block[step][column]: steps are channels and columns are tokens for keys, and
// the other way round for values. Each output is one chain of multiply-adds in step order, so the
// shape of a tile never shows in a result, and a weight of zero changes nothing.

enum { TILE_QUERIES = 6, TILE_VECTORS = 8, CACHE_LINE = 64 };

_Static_assert(WIDE * LANES % BEE_KEY_GROUP == 0, "A tile must hold whole groups of keys.");

typedef enum { KEYS, VALUES, FLOAT_VALUES } block_kind;

typedef struct {
    const void *block;  // At the first step.
    int head_dim, steps;
    const float *in;  // At the first step.
    float *out;
    const char *ahead;  // Prefetched as fast as the block is read.
} product;

INLINE vec load_column(block_kind kind, const product *p, size_t step, size_t column, int vector) {
    const size_t offset = vector * LANES;
    if (kind == FLOAT_VALUES) {
        return load((const float *)p->block + step * p->head_dim + column + offset);
    }
    const uint16_t *halves = p->block;
    if (kind == VALUES) return load_halves(halves + step * p->head_dim + column + offset);
    const size_t within = offset % BEE_KEY_GROUP;
    halves += (column + offset - within) * p->head_dim + within;
    return load_halves(halves + step * BEE_KEY_GROUP);
}

INLINE void tile(block_kind kind, int queries, int vectors, int lanes, product *p, int column) {
    const size_t in_stride = kind == KEYS ? p->head_dim : BEE_PAGE;
    const size_t out_stride = kind == KEYS ? BEE_PAGE : p->head_dim;
    const int step_bytes = vectors * LANES * sizeof(uint16_t);
    float *out = p->out + column;
    vec sums[TILE_QUERIES][TILE_VECTORS];
    UNROLLED for (int q = 0; q < queries; q++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            const float *sum = out + q * out_stride + v * LANES;
            sums[q][v] = kind == KEYS ? splat(0) : load_some(sum, lanes);
        }
    }
    const char *ahead = p->ahead;
    for (size_t step = 0; step < (size_t)p->steps; step++, ahead += step_bytes) {
        UNROLLED for (int line = 0; line < step_bytes; line += CACHE_LINE) {
            if (kind != FLOAT_VALUES) __builtin_prefetch(ahead + line, 0, 2);
        }
        // Keep the shorter side of the tile in registers, and stream the longer one.
        vec held[TILE_VECTORS];
        if (queries < vectors) {
            UNROLLED for (int q = 0; q < queries; q++) held[q] = splat(p->in[q * in_stride + step]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                const vec cached = load_column(kind, p, step, column, v);
                UNROLLED for (int q = 0; q < queries; q++) {
                    sums[q][v] = fused(held[q], cached, sums[q][v]);
                }
            }
        } else {
            UNROLLED for (int v = 0; v < vectors; v++) {
                held[v] = load_column(kind, p, step, column, v);
            }
            UNROLLED for (int q = 0; q < queries; q++) {
                const vec factor = splat(p->in[q * in_stride + step]);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[q][v] = fused(factor, held[v], sums[q][v]);
                }
            }
        }
    }
    p->ahead = ahead;
    UNROLLED for (int q = 0; q < queries; q++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            store_some(out + q * out_stride + v * LANES, sums[q][v], lanes);
        }
    }
}

INLINE void row_of_tiles(block_kind kind, int queries, product p, int column, int end) {
    const int vectors = queries == 1 ? TILE_VECTORS : queries <= 3 ? 4 : WIDE;
    if (kind == KEYS) {  // Whole tiles always fit in a block.
        for (column -= column % (vectors * LANES); column < end; column += vectors * LANES) {
            tile(kind, queries, vectors, LANES, &p, column);
        }
        return;
    }
    for (; column + vectors * LANES <= end; column += vectors * LANES) {
        tile(kind, queries, vectors, LANES, &p, column);
    }
    for (; vectors > 4 && column + 4 * LANES <= end; column += 4 * LANES) {
        tile(kind, queries, 4, LANES, &p, column);
    }
    for (; column < end; column += LANES) {
        tile(kind, queries, 1, end - column < LANES ? end - column : LANES, &p, column);
    }
}

INLINE void block_product(block_kind kind, product p, int count, int begin, int end) {
    while (count) {
        // Seven or eight queries make two middling tiles rather than a full one and a sliver.
        const int queries = count <= TILE_QUERIES ? count : count <= 8 ? 4 : TILE_QUERIES;
        switch (queries) {
        case 1: row_of_tiles(kind, 1, p, begin, end); break;
        case 2: row_of_tiles(kind, 2, p, begin, end); break;
        case 3: row_of_tiles(kind, 3, p, begin, end); break;
        case 4: row_of_tiles(kind, 4, p, begin, end); break;
        case 5: row_of_tiles(kind, 5, p, begin, end); break;
        default: row_of_tiles(kind, 6, p, begin, end); break;
        }
        p.in += queries * (kind == KEYS ? p.head_dim : BEE_PAGE);
        p.out += queries * (kind == KEYS ? BEE_PAGE : p.head_dim);
        p.ahead = p.block;
        count -= queries;
    }
}

static void score(const uint16_t *keys, const void *ahead, int head_dim, int begin, int end,
                  const float *queries, int count, float *scores) {
    const product p = {keys, head_dim, head_dim, queries, scores, ahead};
    block_product(KEYS, p, count, begin, end);
}

static void accumulate(const uint16_t *values, const void *ahead, int head_dim, int begin, int end,
                       const float *weights, int count, float *sums) {
    const uint16_t *first = values + begin * head_dim;
    const product p = {first, head_dim, end - begin, weights + begin, sums, ahead};
    block_product(VALUES, p, count, 0, head_dim);
}

static void score_rows(const float *keys, int head_dim, int tokens, const float *queries, int count,
                       float *scores) {
    for (int q = 0; q < count; q++, queries += head_dim, scores += BEE_PAGE) {
        for (int token = 0; token < tokens; token++) {
            scores[token] = dot_product(queries, keys + token * head_dim, head_dim);
        }
    }
}

static void accumulate_rows(const float *values, int head_dim, int tokens, const float *weights,
                            int count, float *sums) {
    const product p = {values, head_dim, tokens, weights, sums, (const char *)values};
    block_product(FLOAT_VALUES, p, count, 0, head_dim);
}

static void weigh(float *scores, int begin, int end, int count, bee_softmax *softmax, float *sums,
                  int head_dim) {
    for (int q = 0; q < count; q++, scores += BEE_PAGE, sums += head_dim, softmax++) {
        vec peaks = splat(softmax->peak);
        for (int at = begin; at < end; at += BEE_KEY_GROUP) {
            vec group = load(scores + at);
            UNROLLED for (int lane = LANES; lane < BEE_KEY_GROUP; lane += LANES) {
                group = larger(group, load(scores + at + lane));
            }
            peaks = larger(peaks, group);
        }
        const float peak = largest_lane(peaks);
        vec total = splat(0);
        for (int at = begin; at < end; at += LANES) {
            const vec weights = power_of_two(load(scores + at) - splat(peak));
            store(scores + at, weights);
            total += weights;
        }
        if (peak > softmax->peak) {
            const vec shrink = power_of_two(splat(softmax->peak - peak));
            EACH_VECTOR(head_dim, {
                store_some(sums + at, load_some(sums + at, lanes) * shrink, lanes);
            });
            *softmax = (bee_softmax){peak, softmax->total * shrink[0]};
        }
        softmax->total += sum_of_lanes(total);
    }
}
