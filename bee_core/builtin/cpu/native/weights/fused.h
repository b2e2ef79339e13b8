// Products with one input or a few: decode in registers and multiply at once.
//
// Memory sets the pace, and a core draws more from it through several streams than through one. So
// several tiles, far apart, take turns: each advances by a slice of 32 columns.

#define SLICE_COLUMNS 32
#define MOST_ABREAST 4

typedef struct {
    const uint8_t *weights;
    size_t tiles, spacing;  // At most MAX_STREAMS, so many bytes apart.
    size_t blocks;
    ptrdiff_t lead;  // How far from `weights` to prefetch.
    const int8_t *inputs;
    size_t count, input_stride;
    floats (*totals)[PANELS];  // For each tile and input; added to.
} fused_job;

// One slice of a panel, decoded. The scales and mins are those of the whole block.
typedef struct {
    words codes[SLICE_COLUMNS / 4];
    ints factors[2], min_pairs[8];
    floats scale, min_scale;
} slice;

INLINE void decode_slice(panel block, int index, slice *out, decoder decode, scheme s) {
    const int groups = SLICE_COLUMNS / s.group;
    group decoded = {0};
    EACH(g, groups) {
        decode(block, index * groups + g, &decoded);
        words *codes = out->codes + g * group_steps(s);
        EACH(i, group_steps(s)) codes[i] = as_operand(decoded.codes[i], s);
        out->factors[g] = as_factor(decoded.factor, s);
    }
}

INLINE void decode_scales(panel block, slice *out, decoder decode, scheme s) {
    group decoded = {0};
    decode(block, 0, &decoded);
    out->scale = decoded.scale;
    out->min_scale = decoded.min_scale;
    EACH(g, s.mins * group_count(s)) {
        decode(block, g, &decoded);
        out->min_pairs[g / 2] = g % 2 ? out->min_pairs[g / 2] | decoded.min << 16 : decoded.min;
    }
}

// `run` counts from the start of the block, and lies in the decoded slice.
INLINE void multiply_run(const slice decoded[], int panels, int run, const int8_t *input,
                         ints products[], scheme s) {
    const int first = run * run_steps(s), within = first % (SLICE_COLUMNS / 4);
    run_sums partial[PANELS];
    EACH(p, panels) partial[p] = start_run(input, run, s);
    EACH(i, run_steps(s)) EACH(p, panels) {
        partial[p] = dot(partial[p], decoded[p].codes[within + i], input, first + i, s);
    }
    EACH(p, panels) {
        ints factor = decoded[p].factors[within / group_steps(s)];
        products[p] = add_run(products[p], partial[p], factor, input, run, s);
        SETTLE(products[p]);
    }
}

INLINE floats finish_block(floats total, ints product, const slice *decoded, const int8_t *input,
                           scheme s) {
    ints min_product = {0};
    EACH(pair, min_pair_count(s)) {
        min_product = add_mins(min_product, decoded->min_pairs[pair], input, pair, s);
    }
    return add_block(total, product, decoded->scale, min_product, decoded->min_scale, input, s);
}

// Slice `index` of `panels` panels times every input. `products` carries a block's sums from one
// slice to the next.
INLINE void advance_panels(const fused_job *job, panel first, int panels, int index,
                           ints products[][PANELS], floats totals[][PANELS], decoder decode,
                           scheme s) {
    const bool last = index == s.block / SLICE_COLUMNS - 1;
    const int runs = SLICE_COLUMNS / 4 / run_steps(s);
    slice decoded[PANELS];
    EACH(p, panels) {
        panel block = {first.block, first.index + p};
        decode_slice(block, index, &decoded[p], decode, s);
        if (last) decode_scales(block, &decoded[p], decode, s);
    }
    const int8_t *input = job->inputs;
    size_t i = 0;
    ROLLED do {
        SETTLE_POINTER(input);
        ints sums[PANELS], *carried = products[i] + first.index;
        floats *total = totals[i] + first.index;
        EACH(p, panels) sums[p] = index ? carried[p] : splat(0);
        EACH(run, runs) multiply_run(decoded, panels, index * runs + run, input, sums, s);
        EACH(p, panels) {
            if (last) {
                total[p] = finish_block(total[p], sums[p], &decoded[p], input, s);
            } else {
                carried[p] = sums[p];
            }
        }
        input += job->input_stride;
    } while (++i < job->count);
}

// Panels that go `together` share their loads of inputs, but need registers to keep their codes.
INLINE void multiply_fused(fused_job job, int together, size_t block_bytes, decoder decode,
                           scheme s) {
    const int slices = s.block / SLICE_COLUMNS, slice_bytes = TILE_ROWS * block_bytes / slices;
    for (; job.blocks > 0; job.blocks--) {
        ints products[MAX_STREAMS * (FUSED_INPUTS ? FUSED_INPUTS : 1)][PANELS];
        EACH(index, slices) {
            const uint8_t *block = job.weights;
            size_t row = 0;
            ROLLED do {
                prefetch_stream(block + index * slice_bytes, job.lead, slice_bytes);
                ROLLED for (int p = 0; p < PANELS; p += together) {
                    advance_panels(&job, (panel){block, p}, together, index, products + row,
                                   job.totals + row, decode, s);
                }
                block += job.spacing;
                row += job.count;
            } while (row < job.tiles * job.count);
        }
        job.weights += TILE_ROWS * block_bytes;
        job.inputs += input_block_bytes(s);
    }
}

// A block of one slice times `count` inputs. A fitted run loads twice as much of its input, so the
// panels must share those loads, and the registers hold only one run's codes for both.
INLINE void advance_abreast(const uint8_t *block, const int8_t *inputs, size_t stride, int count,
                            floats totals[][PANELS], decoder decode, scheme s) {
    ints products[MOST_ABREAST][PANELS] = {0};
    slice decoded[PANELS];
    SETTLE_POINTER(inputs);
    EACH(run, SLICE_COLUMNS / 4 / run_steps(s)) {
        SETTLE_POINTER(block);  // So that only this run's codes are decoded here.
        EACH(p, PANELS) decode_slice((panel){block, p}, 0, &decoded[p], decode, s);
        EACH(i, count) multiply_run(decoded, PANELS, run, inputs + i * stride, products[i], s);
    }
    EACH(p, PANELS) {
        decode_scales((panel){block, p}, &decoded[p], decode, s);
        EACH(i, count) {
            const int8_t *input = inputs + i * stride;
            totals[i][p] = finish_block(totals[i][p], products[i][p], &decoded[p], input, s);
        }
    }
}

// At least two inputs, in fours, threes and twos.
INLINE void advance_in_groups(const fused_job *job, const uint8_t *block, floats totals[][PANELS],
                              decoder decode, scheme s) {
    size_t i = 0;
    ROLLED do {
        const size_t left = job->count - i;
        const int taken = left == 5 || left == 6 ? 3 : smaller(left, MOST_ABREAST);
        const int8_t *inputs = job->inputs + i * job->input_stride;
        UNROLLED for (int count = 2; count <= MOST_ABREAST; count++) {
            if (taken != count) continue;
            advance_abreast(block, inputs, job->input_stride, count, totals + i, decode, s);
        }
        i += taken;
    } while (i < job->count);
}

INLINE void multiply_abreast(fused_job job, size_t block_bytes, decoder decode, scheme s) {
    for (; job.blocks > 0; job.blocks--) {
        ROLLED for (size_t tile = 0; tile < job.tiles; tile++) {
            const uint8_t *block = job.weights + tile * job.spacing;
            prefetch_stream(block, job.lead, TILE_ROWS * block_bytes);
            advance_in_groups(&job, block, job.totals + tile * job.count, decode, s);
        }
        job.weights += TILE_ROWS * block_bytes;
        job.inputs += input_block_bytes(s);
    }
}

INLINE void multiply_one(fused_job job, size_t block_bytes, decoder decode, scheme s) {
    job.count = 1;  // Known to the compiler, which then uses each code as soon as it is decoded.
    multiply_fused(job, PANELS, block_bytes, decode, s);
}

INLINE void multiply_few(fused_job job, size_t block_bytes, decoder decode, scheme s) {
    if (fits_inputs(s) && s.block == SLICE_COLUMNS) {
        multiply_abreast(job, block_bytes, decode, s);
    } else {
        multiply_fused(job, REGISTERS > 16 ? PANELS : 1, block_bytes, decode, s);
    }
}
