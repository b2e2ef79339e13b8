// Preparing an input row: rounding it to 8 bits, and the sums that arithmetic.h describes.

// Returns the scale. A NaN or an infinity among the values ends up in it, and so in every output.
INLINE float round_block(const float *restrict values, int8_t *restrict rounded, scheme s) {
    int32_t peak_bits = 0;
    for (int i = 0; i < s.block; i++) {
        int32_t magnitude = load_int(values + i) & INT32_MAX;
        peak_bits = magnitude > peak_bits ? magnitude : peak_bits;
    }
    float peak;
    memcpy(&peak, &peak_bits, sizeof peak);
    float inverse = peak > 1e-35f ? INPUT_PEAK / peak : 0;
    for (int i = 0; i < s.block; i++) {
        float shifted = values[i] * inverse + 0x1.8p23f;  // Leaves the integer in the low bits.
        rounded[i] = (int8_t)load_int(&shifted);
    }
    return peak / INPUT_PEAK;
}

INLINE void transpose_block(int8_t *rounded, scheme s) {
    for (int8_t *square = rounded; square < rounded + s.block; square += 16) {
        int8_t before[16];
        memcpy(before, square, sizeof before);
        EACH(i, 16) square[i] = before[transposed_column(i)];
    }
}

typedef int16_t short_pair __attribute__((vector_size(4)));

// Over some steps: the sum of each one's first two inputs, and the sum of its last two.
INLINE short_pair sum_steps(const int8_t *rounded, int steps) {
    // As fields of 16 bits in one number, with 128 added to each input so that none is negative.
    uint64_t sums = 0, low_bytes = 0x00ff00ff00ff00ff;
    EACH(i, steps / 2) {
        uint64_t eight;
        memcpy(&eight, rounded + 8 * i, sizeof eight);
        eight ^= 0x8080808080808080;
        sums += (eight & low_bytes) + (eight >> 8 & low_bytes);
    }
    return (short_pair)(uint32_t)(sums + (sums >> 32)) - (int16_t)(256 * steps);
}

INLINE int32_t run_start(const int8_t *rounded, scheme s) {
    short_pair sums = sum_steps(rounded, run_steps(s));
    if (PAIR_SUMS) return (int32_t)(sums * (int16_t)-operand_zero(s));
    return (sums[0] + sums[1]) * -operand_zero(s);
}

INLINE void write_starts(const int8_t *rounded, int8_t *extras, scheme s) {
    for (int run = 0; run < start_count(s); run++) {
        int32_t start = run_start(rounded + 4 * run_steps(s) * run, s);
        memcpy(extras + 4 * run, &start, sizeof start);
    }
}

INLINE void write_group_sums(const int8_t *rounded, int8_t *extras, scheme s) {
    for (int g = 0; g < 2 * min_pair_count(s); g++) {
        short_pair sums = {0};
        if (g < group_count(s)) sums = sum_steps(rounded + g * s.group, group_steps(s));
        int16_t sum = sums[0] + sums[1];
        memcpy(extras + 2 * g, &sum, sizeof sum);
    }
}

INLINE void prepare_row(const float *row, size_t columns, int8_t *input, scheme s) {
    for (size_t column = 0; column < columns; column += s.block, input += input_block_bytes(s)) {
#if FITTED_INPUTS
        if (fits_inputs(s)) {
            fit_block(row + column, input, s);
            continue;
        }
#endif
        float scale = round_block(row + column, input, s);
        if (s.transposed) transpose_block(input, s);
        memcpy(input + s.block, &scale, sizeof scale);
        write_starts(input, input + s.block + 4, s);
        write_group_sums(input, input + s.block + 4, s);
    }
}
