// Full-byte weights where byte products only come as 16-bit pairs, which they would overflow.
//
// Codes and inputs are widened to 16 bits, even columns apart from odd ones. That takes two
// multiplications for a step. Tiles get by with one, through Winograd's identity
//
//     w0 * x0 + w1 * x1  =  (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1,
//
// in which the last two products belong to one side each and are summed beforehand. It is exact.
//
// Inputs  Each group has its 16 even values, then its 16 odd ones. After the plain starts comes a
//         second set, less the sum of x0 * x1.

typedef struct {
    shorts even, odd;
} wide_step;

INLINE wide_step widen_codes(words codes) {
    return (wide_step){(shorts)codes & 0xff, (shorts)((unsigned_shorts)codes >> 8)};
}

INLINE wide_step wide_inputs(const int8_t *group_inputs, int step) {
    return (wide_step){(shorts)splat(load_int(group_inputs + 4 * step)),
                       (shorts)splat(load_int(group_inputs + 32 + 4 * step))};
}

// As `dot`, with one sum of 32 bits in each lane.
INLINE run_sums wide_dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s) {
    wide_step w = widen_codes(codes), x = wide_inputs(inputs, step);
    ints sums = (ints)partial + (multiply_pairs(w.even, x.even) + multiply_pairs(w.odd, x.odd));
    SETTLE(sums);
    return (run_sums)sums;
}

INLINE ints crossed_dot(wide_step w, wide_step x) {
    return multiply_pairs(w.even + x.odd, w.odd + x.even);
}

INLINE ints crossed_start(const int8_t *input, int g, scheme s) {
    return input_extra(input, start_count(s) + g, s);
}

INLINE void widen_inputs(const int8_t *rounded, int8_t *input, int8_t *extras, scheme s) {
    for (int g = 0; g < group_count(s); g++) {  // Only used where a vector holds one group.
        shorts pairs = (shorts)load_words(rounded + 32 * g);
        shorts even = (shorts)((unsigned_shorts)pairs << 8) >> 8, odd = pairs >> 8;
        store_words(input + 64 * g, (words)even);
        store_words(input + 64 * g + 32, (words)odd);
        ints crossed = multiply_pairs(even, odd);
        int32_t start = load_int(extras + 4 * g);
        EACH(lane, LANES) start -= crossed[lane];
        memcpy(extras + 4 * (start_count(s) + g), &start, sizeof start);
    }
}
