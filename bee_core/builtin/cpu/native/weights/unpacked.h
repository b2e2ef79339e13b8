// Products with many inputs: unpack a chunk of a tile to bytes, once, into the first-level cache;
// then multiply it by a few inputs at a time. Those kernels know only the scheme, not the type.

// An unpacked block is a list of terms, each with a vector for every panel.
typedef words term[PANELS];

enum { SCALE_TERM, MIN_SCALE_TERM };
INLINE int factor_term(scheme s, int g) { return 1 + s.mins + g; }
INLINE int min_term(scheme s, int pair) { return factor_term(s, factor_count(s)) + pair; }
INLINE int code_term(scheme s, int step) { return min_term(s, min_pair_count(s)) + step; }
INLINE int term_count(scheme s) { return code_term(s, s.block / 4); }

// A block in the file may span several of the scheme's.
INLINE void unpack_group(panel block, int file_group, term *restrict terms, decoder decode,
                         scheme s) {
    group decoded = {0};
    decode(block, file_group, &decoded);
    int g = file_group % group_count(s), p = block.index;
    terms += file_group / group_count(s) * term_count(s);
    EACH(i, group_steps(s)) {
        terms[code_term(s, g * group_steps(s) + i)][p] = as_operand(decoded.codes[i], s);
    }
    if (factor_count(s)) terms[factor_term(s, g)][p] = (words)as_factor(decoded.factor, s);
    if (s.mins) {
        words *pair = &terms[min_term(s, g / 2)][p];
        *pair = g % 2 ? *pair | (words)decoded.min << 16 : (words)decoded.min;
    }
    if (g == 0) terms[SCALE_TERM][p] = (words)decoded.scale;
    if (g == 0 && s.mins) terms[MIN_SCALE_TERM][p] = (words)decoded.min_scale;
}

INLINE void unpack_groups(const uint8_t *block, int g, term *terms, decoder decode, scheme s) {
    SETTLE_POINTER(block);
    EACH(p, PANELS) unpack_group((panel){block, p}, g, terms, decode, s);
}

INLINE void unpack_blocks(const uint8_t *block, size_t blocks, term *terms, block_shape shape,
                          decoder decode, scheme s, bool unrolled) {
    int groups = shape.columns / s.group;
    for (; blocks > 0; blocks--) {
        if (unrolled) {
            EACH(g, groups) unpack_groups(block, g, terms, decode, s);
        } else {
            ROLLED for (int g = 0; g < groups; g++) unpack_groups(block, g, terms, decode, s);
        }
        block += TILE_ROWS * shape.bytes;
        terms += shape.columns / s.block * term_count(s);
    }
}

// Weights to fetch from memory meanwhile: each group of columns prefetches some, and moves on.
typedef struct {
    const uint8_t *next;
    size_t stride;
} lookahead;

// Several inputs space the prefetches out, and then staging them only costs time.
INLINE void prefetch_group(lookahead *ahead, int count, scheme s) {
    int most_bits = has_full_bytes(s) ? 9 : s.peak > 15 ? 7 : 5;
    prefetch_lines(ahead->next, TILE_ROWS * s.group * most_bits / 8, STAGED_PREFETCH && count == 1);
    ahead->next += ahead->stride;
}

// An unpacked chunk times a few inputs.
typedef struct {
    const term *terms;
    size_t blocks;
    const int8_t *inputs;
    size_t input_stride;
    floats (*totals)[PANELS];  // For each input; added to.
    lookahead *ahead;
} tile_job;

INLINE void multiply_unpacked_group(const term *terms, int g, const int8_t *const inputs[],
                                    ints products[][PANELS], int count, scheme s) {
    int runs = group_steps(s) / run_steps(s);
    const term *codes = terms + code_term(s, g * group_steps(s));
    // Short runs go input by input, which leaves the registers to the products.
    const int abreast = run_steps(s) > 2 ? count : 1;
    EACH(run, runs) EACH(turn, count / abreast) {
        run_sums partial[TILE_INPUTS][PANELS];
        EACH(j, run_steps(s)) EACH(k, abreast) EACH(p, PANELS) {
            const int step = run * run_steps(s) + j, i = turn + k;
            if (j == 0) partial[i][p] = start_run(inputs[i], g * runs + run, s);
            partial[i][p] = dot(partial[i][p], codes[step][p], inputs[i] + g * s.group, step, s);
            if (j == run_steps(s) - 1) {
                ints factor = (ints)terms[factor_term(s, g)][p];
                products[i][p] =
                    add_run(products[i][p], partial[i][p], factor, inputs[i], g * runs + run, s);
                SETTLE(products[i][p]);
            }
        }
    }
}

INLINE floats finish_unpacked(floats total, ints product, const term *terms, int p,
                              const int8_t *input, scheme s) {
    ints min_product = {0};
    EACH(pair, min_pair_count(s)) {
        min_product = add_mins(min_product, (ints)terms[min_term(s, pair)][p], input, pair, s);
    }
    floats scale = (floats)terms[SCALE_TERM][p], min_scale = (floats)terms[MIN_SCALE_TERM][p];
    return add_block(total, product, scale, min_product, min_scale, input, s);
}

INLINE void multiply_unpacked(const tile_job *job, int count, scheme s) {
    const term *terms = job->terms;
    floats(*totals)[PANELS] = job->totals;
    lookahead ahead = *job->ahead;
    const int8_t *inputs[TILE_INPUTS];
    EACH(i, count) inputs[i] = job->inputs + i * job->input_stride;

    for (size_t block = job->blocks; block > 0; block--, terms += term_count(s)) {
        ints products[TILE_INPUTS][PANELS] = {0};
        ROLLED for (int g = 0; g < group_count(s); g++) {
            prefetch_group(&ahead, count, s);
            multiply_unpacked_group(terms, g, inputs, products, count, s);
        }
        EACH(i, count) {
            EACH(p, PANELS) {
                floats *total = &totals[i][p];
                *total = finish_unpacked(*total, products[i][p], terms, p, inputs[i], s);
            }
            inputs[i] += input_block_bytes(s);
        }
    }
    *job->ahead = ahead;
}
