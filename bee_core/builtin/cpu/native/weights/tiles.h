// The integer tiles, as templates over a decoder and a scheme.
//
// One input   Decode in registers and multiply at once. Memory sets the pace.
// More        Unpack a chunk of a tile to bytes, once, into the first-level cache; then multiply it
//             by a few inputs at a time. Those kernels know only the scheme, not the type.

#define STREAMS 4

INLINE void prefetch_lines(const uint8_t *start, int count) {
    SETTLE_POINTER(start);
    EACH(line, (count + CACHE_LINE - 1) / CACHE_LINE) __builtin_prefetch(start + line * CACHE_LINE);
}

// An unpacked block is a list of terms, each with a vector for every panel.
typedef words term[PANELS];

enum { SCALE_TERM, MIN_SCALE_TERM };
INLINE int factor_term(scheme s, int g) { return 1 + s.mins + g; }
INLINE int min_term(scheme s, int pair) { return factor_term(s, factor_count(s)) + pair; }
INLINE int code_term(scheme s, int step) { return min_term(s, min_pair_count(s)) + step; }
INLINE int term_count(scheme s) { return code_term(s, s.block / 4); }

// Several tiles times one input. The tiles are `spacing` bytes apart and are read side by side,
// because a core draws more from memory through several streams than through one.
typedef struct {
    const uint8_t *weights;
    size_t tiles, spacing, blocks;
    ptrdiff_t lead;  // How far from `weights` to prefetch.
    const int8_t *input;
    floats (*totals)[PANELS];  // For each tile; added to.
} single_job;

INLINE void multiply_group(const uint8_t *block, int g, const int8_t *input, ints products[PANELS],
                           decoder decode, scheme s) {
    group decoded[PANELS] = {0};
    EACH(p, PANELS) decode((panel){block, p}, g, &decoded[p]);
    int runs = group_steps(s) / run_steps(s);
    EACH(run, runs) {
        run_sums partial[PANELS];
        EACH(p, PANELS) partial[p] = start_run(input, g * runs + run, s);
        EACH(i, run_steps(s)) EACH(p, PANELS) {
            int step = run * run_steps(s) + i;
            words codes = as_operand(decoded[p].codes[step], s);
            partial[p] = dot(partial[p], codes, input + g * s.group, step, s);
        }
        EACH(p, PANELS) {
            products[p] += weigh_run(partial[p], as_factor(decoded[p].factor, s), s);
            SETTLE(products[p]);
        }
    }
}

INLINE floats finish_panel(floats total, ints product, panel block, const int8_t *input,
                           decoder decode, scheme s) {
    group decoded = {0};
    ints min_product = {0};
    EACH(pair, min_pair_count(s)) {
        ints two_mins = {0};
        EACH(i, (int)smaller(group_count(s), 2)) {
            decode(block, 2 * pair + i, &decoded);
            two_mins |= decoded.min << 16 * i;
        }
        min_product += weigh_mins(two_mins, input, pair, s);
    }
    decode(block, 0, &decoded);
    return add_block(total, product, decoded.scale, min_product, decoded.min_scale, input, s);
}

// A slice is the 32 columns that one tile advances before the next has its turn.
INLINE void multiply_slice(const single_job *job, int slice, ints products[][PANELS],
                           size_t block_bytes, decoder decode, scheme s) {
    const int slices = s.block / 32, groups = 32 / s.group;
    const size_t slice_bytes = TILE_ROWS * block_bytes / slices;
    const uint8_t *block = job->weights;
    size_t tile = 0;
    ROLLED do {
        const int8_t *input = job->input;
        SETTLE_POINTER(input);
        prefetch_lines(block + job->lead + slice * slice_bytes, slice_bytes);
        ints sums[PANELS];
        EACH(p, PANELS) sums[p] = slice ? products[tile][p] : splat(0);
        EACH(g, groups) multiply_group(block, slice * groups + g, input, sums, decode, s);
        EACH(p, PANELS) {
            if (slice < slices - 1) {
                products[tile][p] = sums[p];
            } else {
                floats *total = &job->totals[tile][p];
                *total = finish_panel(*total, sums[p], (panel){block, p}, input, decode, s);
            }
        }
        block += job->spacing;
    } while (++tile < job->tiles);
}

INLINE void multiply_single(single_job job, size_t block_bytes, decoder decode, scheme s) {
    for (; job.blocks > 0; job.blocks--) {
        ints products[STREAMS][PANELS];
        EACH(slice, s.block / 32) multiply_slice(&job, slice, products, block_bytes, decode, s);
        job.weights += TILE_ROWS * block_bytes;
        job.input += input_block_bytes(s);
    }
}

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

// Weights to fetch from memory meanwhile. Each group of columns prefetches some at `next`, in one
// of STREAMS streams in turn, and moves on.
typedef struct {
    const uint8_t *next;
    size_t stride, spacing, turn;
} lookahead;

INLINE void prefetch_group(lookahead *ahead, scheme s) {
    int most_bits = s.peak > 64 ? 9 : s.peak > 15 ? 7 : 5;
    const uint8_t *start = ahead->next + ahead->turn++ % STREAMS * ahead->spacing;
    prefetch_lines(start, TILE_ROWS * s.group * most_bits / 8);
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
    EACH(run, runs) {
        run_sums partial[TILE_INPUTS][PANELS];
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

INLINE void multiply_unpacked(const tile_job *job, int count, scheme s) {
    const term *terms = job->terms;
    floats(*totals)[PANELS] = job->totals;
    lookahead ahead = *job->ahead;
    const int8_t *inputs[TILE_INPUTS];
    EACH(i, count) inputs[i] = job->inputs + i * job->input_stride;

    for (size_t block = job->blocks; block > 0; block--, terms += term_count(s)) {
        ints products[TILE_INPUTS][PANELS] = {0};
        ROLLED for (int g = 0; g < group_count(s); g++) {
            prefetch_group(&ahead, s);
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
    *job->ahead = ahead;
}
