// Kernels on one row or one head. floats.h says what each computes. An output may be an input.

static float dot(const float *x, const float *y, int n) { return dot_product(x, y, n); }

static void scale_add(const float *x, float factor, const float *y, float *out, int n) {
    EACH_VECTOR(n, {
        const vec scaled = load_some(x + at, lanes) * splat(factor);
        store_some(out + at, y ? scaled + load_some(y + at, lanes) : scaled, lanes);
    });
}

static void multiply(const float *x, const float *y, float *out, int n) {
    EACH_VECTOR(n, {
        store_some(out + at, load_some(x + at, lanes) * load_some(y + at, lanes), lanes);
    });
}

static void norm(const float *x, const float *weight, float epsilon, bool centred, float *out,
                 int n) {
    if (centred) {
        vec sum = splat(0);
        EACH_VECTOR(n, sum += load_some(x + at, lanes););
        const vec mean = splat(sum_of_lanes(sum) / n);
        EACH_VECTOR(n, store_some(out + at, load_some(x + at, lanes) - mean, lanes););
        x = out;
    }
    const vec factor = splat(1 / sqrtf(dot_product(x, x, n) / n + epsilon));
    EACH_VECTOR(n, {
        const vec unit = load_some(x + at, lanes) * factor;
        store_some(out + at, unit * load_some(weight + at, lanes), lanes);
    });
}

INLINE vec activation(bee_activation kind, vec x, vec y) {
    switch (kind) {
    case BEE_SILU:
        return times_sigmoid(x, x) * y;
    case BEE_GELU:
        return x * fused(splat(0.5f), error_function(x * splat(0.707106781f)), splat(0.5f)) * y;
    case BEE_GELU_TANH:  // (1 + tanh(u)) / 2 is sigmoid(2u).
        return times_sigmoid(x, x * fused(x * x, splat(0.0713548163f), splat(1.59576912f))) * y;
    case BEE_SIGMOID:
        return times_sigmoid(splat(1), x) * y;
    case BEE_CLAMPED_SWIGLU:
        x = smaller(x, splat(7));
        y = smaller(larger(y, splat(-7)), splat(7));
        return times_sigmoid(x, x * splat(1.702f)) * (y + splat(1));
    case BEE_ADD:
        return x + y;
    case BEE_MULTIPLY:
        return x * y;
    case BEE_MINIMUM:
        return smaller(x, y);
    case BEE_MAXIMUM:
        return larger(x, y);
    default:
        return times_sigmoid(y + y, (x + x) / y) - y;
    }
}

static void activate(bee_activation kind, const float *x, const float *y, float *out, int n) {
    EACH_VECTOR(n, {
        const vec second = y ? load_some(y + at, lanes) : splat(1);
        store_some(out + at, activation(kind, load_some(x + at, lanes), second), lanes);
    });
}

static void convolve(const float *const *rows, const float *weights, size_t stride, int taps,
                     float *out, int n) {
    EACH_VECTOR(n, {
        vec sum = splat(0);
        for (int tap = 0; tap < taps; tap++) {
            const vec weight = load_some(weights + tap * stride + at, lanes);
            sum = fused(load_some(rows[tap] + at, lanes), weight, sum);
        }
        store_some(out + at, sum, lanes);
    });
}

// Plain loops, which compilers turn into vector code with the right shuffles.
INLINE void rotate_pairs(float *restrict x, const float *restrict angles, int pairs, size_t step,
                         size_t gap) {
    for (int pair = 0; pair < pairs; pair++) {
        const float cosine = angles[pair], sine = angles[pairs + pair];
        const float first = x[pair * step], second = x[pair * step + gap];
        x[pair * step] = first * cosine - second * sine;
        x[pair * step + gap] = second * cosine + first * sine;
    }
}

static void rotate(float *x, const float *angles, int pairs, bool adjacent) {
    if (adjacent) {
        rotate_pairs(x, angles, pairs, 2, 1);
    } else {
        rotate_pairs(x, angles, pairs, 1, pairs);
    }
}

// The butterflies whose two ends lie in one vector.
INLINE vec hadamard_of_lanes(vec x, int size) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        vec signs = splat(1);
        UNROLLED for (int lane = 0; lane < LANES; lane++) signs[lane] = lane & distance ? -1 : 1;
        if (distance < size) x = fused(x, signs, swap(x, distance));
    }
    return x;
}

static void hadamard(float *x, const float *before, const float *after, int size, int n) {
    for (float *run = x; run < x + n; run += size) {
        EACH_VECTOR(size, {
            const vec flipped = load_some(run + at, lanes) * load_some(before + at, lanes);
            store_some(run + at, hadamard_of_lanes(flipped, lanes), lanes);
        });
        for (int distance = LANES; distance < size; distance *= 2) {
            for (int at = 0; at < size; at = (at + distance + LANES) & ~distance) {
                const vec low = load(run + at), high = load(run + at + distance);
                store(run + at, low + high);
                store(run + at + distance, low - high);
            }
        }
        multiply(run, after, run, size);
    }
}

static void make_finite(float *x, float limit, int n) {
    EACH_VECTOR(n, {
        const vec value = load_some(x + at, lanes);
        const vec number = (vec)((ivec)value & (ivec)(value == value));
        store_some(x + at, smaller(larger(number, splat(-limit)), splat(limit)), lanes);
    });
}

static void to_halves(const float *x, uint16_t *out, int n) {
    EACH_VECTOR(n, {
        uint16_t halves[LANES];
        store_halves(halves, load_some(x + at, lanes));
        memcpy(out + at, halves, lanes * sizeof(uint16_t));
    });
}

static void to_floats(const uint16_t *x, float *out, int n) {
    EACH_VECTOR(n, store_some(out + at, load_halves(x + at), lanes););
}
