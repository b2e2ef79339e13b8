// The float kernels of one instruction set: everything that the runtime computes but weights.
//
// Invariance A result depends only on its own row or query. Sums over channels or tokens run in
//            one fixed order, and the last partial vector takes the same path as the others.
// Blocks     A block is one head's float16 keys or values for BEE_PAGE tokens. Values are
//            [token][channel]. Keys are [token / 16][channel][token % 16], so that a vector holds
//            several tokens and a score needs no horizontal sum.
// Caller     Leaves 64 readable bytes after every block.
#ifndef BEE_FLOATS_H
#define BEE_FLOATS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BEE_PAGE = 128,
    BEE_KEY_GROUP = 16,
    BEE_STRIP = 32,  // Columns of a recurrent state that are stored and updated together.
};

// Functions of x and y. The first four are activation(x) * y, and contracts/ops.py has the rest.
typedef enum {
    BEE_SILU, BEE_GELU, BEE_GELU_TANH, BEE_SIGMOID,
    BEE_CLAMPED_SWIGLU, BEE_ADD, BEE_MULTIPLY, BEE_MINIMUM, BEE_MAXIMUM, BEE_SOFT_CAP,
} bee_activation;

// A softmax in progress, in base 2: the largest score so far, and the sum of 2^(score - peak).
typedef struct {
    float peak, total;
} bee_softmax;

// One query's product with tokens `begin` to `end` of a block, for `count` queries.
typedef void bee_block_product(const uint16_t *block, const void *ahead, int head_dim, int begin,
                               int end, const float *in, int count, float *out);

typedef struct {
    float (*dot)(const float *x, const float *y, int n);
    // out = x * factor + y. `y` may be NULL.
    void (*scale_add)(const float *x, float factor, const float *y, float *out, int n);
    void (*multiply)(const float *x, const float *y, float *out, int n);
    // out = x / sqrt(mean square + epsilon) * weight, less the mean first if `centred`.
    void (*norm)(const float *x, const float *weight, float epsilon, bool centred, float *out,
                 int n);
    // out = kind(x, y). A `y` of NULL is all ones.
    void (*activate)(bee_activation kind, const float *x, const float *y, float *out, int n);
    // out = sum over i < taps of rows[i] * weights[i], where weights are `stride` apart.
    void (*convolve)(const float *const *rows, const float *weights, size_t stride, int taps,
                     float *out, int n);
    // `angles` holds `pairs` cosines, then as many sines.
    void (*rotate)(float *x, const float *angles, int pairs, bool adjacent);
    // Each run of `size` channels becomes after * H(before * x), where H is not normalised.
    void (*hadamard)(float *x, const float *before, const float *after, int size, int n);
    // Hold values within +-limit, and turn NaN into zero.
    void (*make_finite)(float *x, float limit, int n);
    void (*to_halves)(const float *x, uint16_t *out, int n);
    void (*to_floats)(const uint16_t *x, float *out, int n);

    // Queries [count][head_dim] to scores [count][BEE_PAGE]. May write beyond `begin` and `end`.
    bee_block_product *score;
    // Weights [count][BEE_PAGE], added into sums [count][head_dim].
    bee_block_product *accumulate;
    // The same on the first `tokens` float rows of [token][channel].
    void (*score_rows)(const float *keys, int head_dim, int tokens, const float *queries, int count,
                       float *scores);
    void (*accumulate_rows)(const float *values, int head_dim, int tokens, const float *weights,
                            int count, float *sums);
    // Turn scores `begin` to `end`, multiples of 16, into weights. Where that raises a query's
    // peak, shrink its sums to match. A score of -infinity weighs exactly zero.
    void (*weigh)(float *scores, int begin, int end, int count, bee_softmax *softmax, float *sums,
                  int head_dim);

    // A strip of state is [key_dim][BEE_STRIP]. Write its products with a key and a query.
    void (*recall)(const float *state, const float *key, const float *query, int key_dim,
                   float *by_key, float *by_query);
    // out = decay * state + outer(key, change)
    void (*remember)(const float *state, float decay, const float *key, const float *change,
                     int key_dim, float *out);
} bee_floats;

// Each exists only in a build for its architecture.
extern const bee_floats bee_floats_avx2, bee_floats_avx512, bee_floats_neon, bee_floats_portable;

// The table for "avx2", "avx512", "neon" or "portable". NULL if this build lacks it.
const bee_floats *bee_floats_named(const char *isa);

#endif
