// The integer tiles, as templates over a decoder and a scheme.
//
// One input   Decode in registers and multiply at once. Memory sets the pace.
// More        Unpack a chunk of a tile to bytes, once, into the first-level cache; then multiply it
//             by a few inputs at a time. Those kernels know only the scheme, not the type.

// Keep the compiler from regrouping sums or hoisting loads: either costs it the registers.
#define SETTLE_POINTER(pointer) __asm__("" : "+r"(pointer))

// An unpacked block is a list of terms, each with a vector for every panel.
typedef words term[PANELS];

enum { SCALE_TERM, MIN_SCALE_TERM };
INLINE int factor_term(scheme s, int g) { return 1 + s.mins + g; }
INLINE int min_term(scheme s, int pair) { return factor_term(s, factor_count(s)) + pair; }
INLINE int code_term(scheme s, int step) { return min_term(s, min_pair_count(s)) + step; }
INLINE int term_count(scheme s) { return code_term(s, s.block / 4); }

// Weights to fetch from memory meanwhile: each prefetch moves on by `stride` bytes.
typedef struct {
    const uint8_t *next;
    size_t stride;
} lookahead;

typedef struct {
    ints product, min_product;
} block_sums;

INLINE void multiply_group(const uint8_t *panel, int g, const int8_t *input, block_sums *sums,
                           decoder decode, scheme s) {
    group decoded = {0};
    SETTLE_POINTER(panel);
    decode(panel, g, &decoded);
    int runs = group_steps(s) / run_steps(s);
    EACH(run, runs) {
        ints partial = start_run(input, g * runs + run, s);
        EACH(i, run_steps(s)) {
            int step = run * run_steps(s) + i;
            words codes = as_operand(decoded.codes[step], s);
            partial = dot(partial, codes, input + g * s.group, step, s);
        }
        sums->product += weigh_run(partial, as_factor(decoded.factor), s);
    }
    if (s.mins) sums->min_product += weigh_mins(decoded.min << g % 2 * 16, input, g / 2, s);
}

INLINE floats multiply_panel(floats total, const uint8_t *panel, const int8_t *input,
                             decoder decode, scheme s, effort level) {
    block_sums sums = {0};
    if (level == TUNED) {
        EACH(g, group_count(s)) multiply_group(panel, g, input, &sums, decode, s);
    } else {
        ROLLED for (int g = 0; g < group_count(s); g++) {
            multiply_group(panel, g, input, &sums, decode, s);
        }
    }
    group first = {0};
    decode(panel, 0, &first);
    return add_block(total, sums.product, first.scale, sums.min_product, first.min_scale, input, s);
}

// Several tiles times one input. The tiles are `spacing` bytes apart and are read side by side,
// because a core draws more from memory through several streams than through one.
typedef struct {
    const uint8_t *weights;
    size_t tiles, spacing, blocks;
    const uint8_t *ahead;  // Prefetched at the pace at which `weights` is read.
    const int8_t *input;
    floats (*totals)[PANELS];  // Added to.
} single_job;

INLINE void multiply_single(const single_job *job, size_t block_bytes, decoder decode, scheme s,
                            effort level) {
    const size_t panel_bytes = LANES * block_bytes, spacing = job->spacing, tiles = job->tiles;
    const uint8_t *weights = job->weights, *ahead = job->ahead;
    const int8_t *input = job->input;
    floats(*totals)[PANELS] = job->totals;
    for (size_t block = job->blocks; block > 0; block--) {
        for (size_t tile = 0; tile < tiles; tile++) {
            ROLLED for (int p = 0; p < PANELS; p++) {
                size_t offset = tile * spacing + p * panel_bytes;
                for (size_t line = 0; line < panel_bytes; line += CACHE_LINE) {
                    __builtin_prefetch(ahead + offset + line);
                }
                SETTLE_POINTER(input);
                totals[tile][p] =
                    multiply_panel(totals[tile][p], weights + offset, input, decode, s, level);
            }
        }
        weights += PANELS * panel_bytes;
        ahead += PANELS * panel_bytes;
        input += input_block_bytes(s);
    }
}

// A block in the file may span several of the scheme's.
INLINE void unpack_group(const uint8_t *panel, int file_group, int p, term *restrict terms,
                         decoder decode, scheme s) {
    group decoded = {0};
    SETTLE_POINTER(panel);
    decode(panel, file_group, &decoded);
    int g = file_group % group_count(s);
    terms += file_group / group_count(s) * term_count(s);
    EACH(i, group_steps(s)) {
        terms[code_term(s, g * group_steps(s) + i)][p] = as_operand(decoded.codes[i], s);
    }
    if (factor_count(s)) terms[factor_term(s, g)][p] = (words)as_factor(decoded.factor);
    if (s.mins) {
        words *pair = &terms[min_term(s, g / 2)][p];
        *pair = g % 2 ? *pair | (words)decoded.min << 16 : (words)decoded.min;
    }
    if (g == 0) terms[SCALE_TERM][p] = (words)decoded.scale;
    if (g == 0 && s.mins) terms[MIN_SCALE_TERM][p] = (words)decoded.min_scale;
}

INLINE void unpack_blocks(const uint8_t *panel, size_t blocks, term *restrict terms,
                          block_shape shape, decoder decode, scheme s, effort level) {
    int groups = shape.columns / s.group;
    for (; blocks > 0; blocks--, terms += shape.columns / s.block * term_count(s)) {
        ROLLED for (int p = 0; p < PANELS; p++, panel += LANES * shape.bytes) {
            if (level == TUNED) {
                EACH(g, groups) unpack_group(panel, g, p, terms, decode, s);
            } else {
                ROLLED for (int g = 0; g < groups; g++) unpack_group(panel, g, p, terms, decode, s);
            }
        }
    }
}

// An unpacked chunk times a few inputs.
typedef struct {
    const term *terms;
    size_t blocks;
    const int8_t *inputs;
    size_t input_stride;
    floats (*totals)[PANELS];  // For each input; added to.
    lookahead ahead;           // Moved on.
} tile_job;

// Enough to cover the packed bytes of one group of a tile, at the scheme's most bits per weight.
INLINE int prefetches_per_group(scheme s) {
    int bits = s.peak > 64 ? 9 : s.peak > 15 ? 7 : 5;
    return (TILE_ROWS * s.group * bits / 8 + CACHE_LINE - 1) / CACHE_LINE;
}

INLINE void multiply_unpacked_group(const term *terms, int g, const int8_t *const inputs[],
                                    ints products[][PANELS], int count, scheme s) {
    int runs = group_steps(s) / run_steps(s);
    const term *codes = terms + code_term(s, g * group_steps(s));
    EACH(run, runs) {
        ints partial[TILE_INPUTS][PANELS];
        EACH(i, count) EACH(p, PANELS) partial[i][p] = start_run(inputs[i], g * runs + run, s);
        EACH(j, run_steps(s)) EACH(i, count) EACH(p, PANELS) {
            int step = run * run_steps(s) + j;
            partial[i][p] = dot(partial[i][p], codes[step][p], inputs[i] + g * s.group, step, s);
            if (j == run_steps(s) - 1) {
                products[i][p] += weigh_run(partial[i][p], (ints)terms[factor_term(s, g)][p], s);
                SETTLE(products[i][p]);
            }
        }
    }
}

INLINE void multiply_unpacked(tile_job *job, int count, scheme s) {
    const term *terms = job->terms;
    floats(*totals)[PANELS] = job->totals;
    lookahead ahead = job->ahead;
    const int8_t *inputs[TILE_INPUTS];
    EACH(i, count) inputs[i] = job->inputs + i * job->input_stride;

    for (size_t block = job->blocks; block > 0; block--, terms += term_count(s)) {
        ints products[TILE_INPUTS][PANELS] = {0};
        ROLLED for (int g = 0; g < group_count(s); g++) {
            EACH(i, prefetches_per_group(s)) {
                __builtin_prefetch(ahead.next, 0, 2);
                ahead.next += ahead.stride;
            }
            multiply_unpacked_group(terms, g, inputs, products, count, s);
        }
        EACH(i, count) {
            EACH(p, PANELS) {
                ints min_product = {0};
                EACH(pair, min_pair_count(s)) {
                    min_product += weigh_mins((ints)terms[min_term(s, pair)][p], inputs[i], pair, s);
                }
                totals[i][p] = add_block(totals[i][p], products[i][p], (floats)terms[SCALE_TERM][p],
                                         min_product, (floats)terms[MIN_SCALE_TERM][p], inputs[i], s);
            }
            inputs[i] += input_block_bytes(s);
        }
    }
    job->ahead = ahead;
}
