// The arithmetic that all integer tiles share, and the prepared inputs that it reads.
//
// Runs    `dot` sums a run of steps before the group's factor is applied. With 32-bit sums a run is
//         the whole group; with 16-bit sums it is as long as cannot overflow.
// Starts  Where `dot` multiplies unsigned codes, a run starts from -zero times the sum of its
//         inputs. On the way a 16-bit sum may wrap, but the run's true total fits, so it is exact.
// Fitting Where full-byte weights meet 16-bit sums, a run is two steps, and the four inputs of each
//         sum have a multiplier of their own. It is chosen so that no pair's magnitudes add up to
//         more than 127, and then nothing overflows. The widening multiplication applies it.
// Inputs  For each block: its int8 values, their float scale, then the start of each run or, in a
//         scheme with mins, the 16-bit sum of each group; last, each fitted run's two multipliers.

#define INPUT_PEAK 127

INLINE int group_count(scheme s) { return s.block / s.group; }
INLINE int group_steps(scheme s) { return s.group / 4; }
INLINE int factor_count(scheme s) { return s.block > s.group ? group_count(s) : 0; }
INLINE int min_pair_count(scheme s) { return s.mins ? (group_count(s) + 1) / 2 : 0; }

INLINE int run_steps(scheme s) {
    if (fits_inputs(s)) return 2;
    int safe = PAIR_SUMS ? INT16_MAX / (2 * s.peak * INPUT_PEAK) : 8;
    int steps = safe >= 8 ? 8 : safe >= 4 ? 4 : safe >= 2 ? 2 : 1;
    return steps < group_steps(s) ? steps : group_steps(s);
}

INLINE int run_count(scheme s) { return s.block / 4 / run_steps(s); }
INLINE int start_count(scheme s) { return operand_zero(s) ? run_count(s) : 0; }
INLINE int multiplier_pair_count(scheme s) { return fits_inputs(s) ? run_count(s) : 0; }

INLINE size_t input_block_bytes(scheme s) {
    return s.block + 4 * (1 + start_count(s) + min_pair_count(s) + multiplier_pair_count(s));
}

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
INLINE size_t input_row_bytes(scheme s, size_t columns) {
    return round_up(columns / s.block * input_block_bytes(s), CACHE_LINE) | CACHE_LINE;
}

INLINE floats input_scale(const int8_t *input, scheme s) {
    float scale;
    memcpy(&scale, input + s.block, sizeof scale);
    return splat_float(scale);
}

// A start, or a pair of sums or of multipliers.
INLINE ints input_extra(const int8_t *input, int index, scheme s) {
    return splat(load_int(input + s.block + 4 + 4 * index));
}

INLINE words as_operand(words codes, scheme s) {
    return add_to_bytes(codes, operand_zero(s) - s.zero);
}

INLINE ints as_factor(ints factor, scheme s) {
    bool in_both_halves = PAIR_SUMS && factor_count(s);
    return in_both_halves ? (ints)arrange_bytes((words)factor, 0x01000100) : factor;
}

INLINE run_sums start_run(const int8_t *input, int run, scheme s) {
    return (run_sums)(start_count(s) ? input_extra(input, run, s) : splat(0));
}

// Add a finished run times its group's `as_factor`, which a scheme without factors ignores.
INLINE ints add_run(ints product, run_sums partial, ints factor, const int8_t *input, int run,
                    scheme s) {
    if (!PAIR_SUMS) return product + (factor_count(s) ? (ints)partial * factor : (ints)partial);
    shorts weight = (shorts)(factor_count(s) ? factor : splat(0x00010001));
    if (fits_inputs(s)) weight *= (shorts)input_extra(input, start_count(s) + run, s);
    return add_pairs(product, (shorts)partial, weight);
}

// Add the mins of groups 2 * pair and 2 * pair + 1 times the sums of their inputs.
INLINE ints add_mins(ints min_product, ints two_mins, const int8_t *input, int pair, scheme s) {
    return add_pairs(min_product, (shorts)two_mins, (shorts)input_extra(input, pair, s));
}

// The only step in floats.
INLINE floats add_block(floats total, ints product, floats scale, ints min_product,
                        floats min_scale, const int8_t *input, scheme s) {
    floats block = to_floats(product) * scale;
    if (s.mins) block = multiply_add(to_floats(min_product), -min_scale, block);
    return multiply_add(block, input_scale(input, s), total);
}
