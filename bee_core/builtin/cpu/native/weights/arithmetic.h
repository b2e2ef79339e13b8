// The arithmetic that all integer tiles share, and the prepared inputs that it reads.
//
// Runs    `dot` sums a run of steps before the group's factor is applied. With 32-bit sums a run is
//         the whole group; with 16-bit sums it is as long as cannot overflow.
// Starts  Where `dot` multiplies unsigned codes, a run starts from -zero times the sum of its
//         inputs. On the way a 16-bit sum may wrap, but the run's true total fits, so it is exact.
// Inputs  For each block: its int8 values, their float scale, then the start of each run or, in a
//         scheme with mins, the 16-bit sum of each group.

#define INPUT_PEAK 127

INLINE int group_count(scheme s) { return s.block / s.group; }
INLINE int group_steps(scheme s) { return s.group / 4; }
INLINE int factor_count(scheme s) { return s.block > s.group ? group_count(s) : 0; }
INLINE int min_pair_count(scheme s) { return s.mins ? (group_count(s) + 1) / 2 : 0; }

INLINE int run_steps(scheme s) {
    int safe = PAIR_SUMS ? INT16_MAX / (2 * s.peak * INPUT_PEAK) : 8;
    int steps = safe >= 8 ? 8 : safe >= 4 ? 4 : safe >= 2 ? 2 : 1;
    return steps < group_steps(s) ? steps : group_steps(s);
}

INLINE int start_count(scheme s) { return operand_zero(s) ? s.block / 4 / run_steps(s) : 0; }

INLINE size_t input_block_bytes(scheme s) {
    return s.block + 4 * (1 + start_count(s) + min_pair_count(s));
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

// A start or a pair of sums.
INLINE ints input_extra(const int8_t *input, int index, scheme s) {
    return splat(load_int(input + s.block + 4 + 4 * index));
}

INLINE words as_operand(words codes, scheme s) {
    return add_to_bytes(codes, operand_zero(s) - s.zero);
}

INLINE ints as_factor(ints factor) {
    return PAIR_SUMS ? (ints)arrange_bytes((words)factor, 0x01000100) : factor;
}

INLINE ints start_run(const int8_t *input, int run, scheme s) {
    return start_count(s) ? input_extra(input, run, s) : splat(0);
}

// A finished run times its group's `as_factor`, which is ignored in a scheme without factors.
INLINE ints weigh_run(ints partial, ints factor, scheme s) {
    if (!PAIR_SUMS) return factor_count(s) ? partial * factor : partial;
    return multiply_pairs((shorts)partial, (shorts)(factor_count(s) ? factor : splat(0x00010001)));
}

// The mins of groups 2 * pair and 2 * pair + 1, times the sums of their inputs.
INLINE ints weigh_mins(ints two_mins, const int8_t *input, int pair, scheme s) {
    return multiply_pairs((shorts)two_mins, (shorts)input_extra(input, pair, s));
}

// The only step that rounds.
INLINE floats add_block(floats total, ints product, floats scale, ints min_product,
                        floats min_scale, const int8_t *input, scheme s) {
    floats block = to_floats(product) * scale;
    if (s.mins) block = multiply_add(to_floats(min_product), -min_scale, block);
    return multiply_add(block, input_scale(input, s), total);
}

// Round one block of inputs. A NaN or an infinity among them ends up in the scale, and so in every
// output.
INLINE void round_block(const float *restrict values, int8_t *restrict input, scheme s) {
    int32_t peak_bits = 0;
    ROLLED for (int i = 0; i < s.block; i++) {
        int32_t magnitude = load_int(values + i) & INT32_MAX;
        peak_bits = magnitude > peak_bits ? magnitude : peak_bits;
    }
    float peak;
    memcpy(&peak, &peak_bits, sizeof peak);
    float scale = peak / INPUT_PEAK, inverse = peak > 1e-35f ? INPUT_PEAK / peak : 0;
    ROLLED for (int i = 0; i < s.block; i++) {
        float shifted = values[i] * inverse + 0x1.8p23f;  // Leaves the integer in the low bits.
        input[i] = (int8_t)load_int(&shifted);
    }
    memcpy(input + s.block, &scale, sizeof scale);
}

// Add up the block's inputs for its starts or its mins.
INLINE void sum_block(int8_t *input, scheme s) {
    typedef int16_t pair __attribute__((vector_size(4)));
    int16_t twos[128];
    ROLLED for (int i = 0; i < s.block / 2; i++) twos[i] = input[2 * i] + input[2 * i + 1];

    int8_t *extras = input + s.block + 4;
    int steps = s.mins ? group_steps(s) : run_steps(s);
    if (s.mins) memset(extras, 0, 4 * min_pair_count(s));
    ROLLED for (int i = 0; i < s.block / 4 / steps; i++) {
        pair sums = {0};
        EACH(step, steps) sums += (pair)load_int(twos + 2 * (i * steps + step));
        int16_t sum = sums[0] + sums[1];
        int32_t start = PAIR_SUMS ? (int32_t)(sums * (int16_t)-operand_zero(s))
                                  : sum * -operand_zero(s);
        if (s.mins) {
            memcpy(extras + 2 * i, &sum, sizeof sum);
        } else {
            memcpy(extras + 4 * i, &start, sizeof start);
        }
    }
}

INLINE void prepare_row(const float *row, size_t columns, int8_t *input, scheme s) {
    for (size_t column = 0; column < columns; column += s.block) {
        round_block(row + column, input, s);
        if (s.mins || start_count(s)) sum_block(input, s);
        input += input_block_bytes(s);
    }
}
