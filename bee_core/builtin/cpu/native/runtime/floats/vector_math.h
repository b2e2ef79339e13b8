// Loads, sums and the exponential, over the vocabulary of kernels.h.
//
// Error  `power_of_two` is within 2e-7 of exact, relatively, and `error_function` within 3e-7.

#define LOG2_E 1.44269504088896341f

// Run the statements for each vector of a row of n floats, with `at` its offset and `lanes` its
// length. The loop over whole vectors is compiled apart, where `lanes` is a constant.
#define EACH_VECTOR(n, ...)                     \
    do {                                        \
        int at = 0;                             \
        for (; at + LANES <= (n); at += LANES) { \
            const int lanes = LANES;            \
            __VA_ARGS__                         \
        }                                       \
        if (at < (n)) {                         \
            const int lanes = (n) - at;         \
            __VA_ARGS__                         \
        }                                       \
    } while (0)

typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }

INLINE void store(float *to, vec x) { *(unaligned_vec *)to = x; }

INLINE vec load_some(const float *from, int lanes) {
    if (lanes == LANES) return load(from);
    float padded[LANES] = {0};
    memcpy(padded, from, lanes * sizeof(float));
    return load(padded);
}

INLINE void store_some(float *to, vec x, int lanes) {
    float padded[LANES];
    store(lanes == LANES ? to : padded, x);
    if (lanes != LANES) memcpy(to, padded, lanes * sizeof(float));
}

INLINE float sum_of_lanes(vec x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += swap(x, distance);
    return x[0];
}

INLINE float largest_lane(vec x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) {
        x = larger(x, swap(x, distance));
    }
    return x[0];
}

// 2^x for x <= 127. It is exactly 1 at 0, and exactly 0 from -127 down.
INLINE vec power_of_two(vec x) {
    // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
    const vec shifter = splat(0x1.8p23f + 127);
    x = larger(x, splat(-127));
    const vec shifted = x + shifter;
    const vec fraction = x - (shifted - shifter);
    vec series = fused(splat(0.00132647246f), fraction, splat(0.00967151361f));
    series = fused(series, fraction, splat(0.0555073376f));
    series = fused(series, fraction, splat(0.240222421f));
    series = fused(series, fraction, splat(0.693146978f));
    series = fused(series, fraction, splat(1));
    return series * (vec)((ivec)shifted << 23);
}

// y * sigmoid(x)
INLINE vec times_sigmoid(vec y, vec x) {
    return y / (splat(1) + power_of_two(smaller(x * splat(-LOG2_E), splat(126))));
}

// Abramowitz and Stegun's formula 7.1.26.
INLINE vec error_function(vec x) {
    const ivec sign = (ivec)x & 0x80000000u;
    const vec t = splat(1) / fused(splat(0.3275911f), (vec)((ivec)x ^ sign), splat(1));
    vec series = fused(splat(1.061405429f), t, splat(-1.453152027f));
    series = fused(series, t, splat(1.421413741f));
    series = fused(series, t, splat(-0.284496736f));
    series = fused(series, t, splat(0.254829592f));
    const vec magnitude = splat(1) - series * t * power_of_two(x * x * splat(-LOG2_E));
    return (vec)((ivec)magnitude ^ sign);
}

INLINE float dot_product(const float *x, const float *y, int n) {
    vec even = splat(0), odd = splat(0);
    const int paired = n - n % (2 * LANES);
    for (int at = 0; at < paired; at += 2 * LANES) {
        even = fused(load(x + at), load(y + at), even);
        odd = fused(load(x + at + LANES), load(y + at + LANES), odd);
    }
    x += paired, y += paired;
    EACH_VECTOR(n - paired, {
        even = fused(load_some(x + at, lanes), load_some(y + at, lanes), even);
    });
    return sum_of_lanes(even + odd);
}
