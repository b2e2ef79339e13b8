// What the matmul kernels share: their arguments, and what is done to a finished sum.
//
// out = activation(x @ weights.T + biases), then plus or times `other`. So a residual, and the
// gate of an MLP, cost no dispatch of their own.

#include "common.h"
#include "weights.h"

#define SILU 1
#define GELU 2
#define GELU_TANH 3

#define ADD 1
#define MULTIPLY 2

struct MatMul {
    uint rows;
    uint outputs;
    uint pieces;  // Of 16 columns.
    uint row_bytes;
    uint has_biases;
    uint activation;
    uint join;
    // Not 0 for a bank of experts. A row is then a token's visit to one expert, and reads the
    // input row / fan.
    uint fan;
};

// Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
inline float normal_distribution(float x) {
    float z = fabs(x) * 0.70710678f;
    float t = 1.0f / (1.0f + 0.3275911f * z);
    float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    float tail = 0.5f * t * (0.254829592f + t * (-0.284496736f + t * series)) * exp(-z * z);
    return x < 0.0f ? tail : 1.0f - tail;
}

inline float activate(float x, uint activation) {
    if (activation == SILU) return silu(x);
    if (activation == GELU) return x * normal_distribution(x);
    if (activation == GELU_TANH) return x * logistic(1.59576912f * (x + 0.044715f * x * x * x));
    return x;
}

inline void finish(constant MatMul& args, float sum, uint row, uint output,
                   device const float* biases, device const float* other, device float* out) {
    ulong at = ulong(row) * args.outputs + output;
    if (args.has_biases != 0) sum += biases[output];
    sum = activate(sum, args.activation);
    if (args.join == ADD) sum += other[at];
    if (args.join == MULTIPLY) sum *= other[at];
    out[at] = sum;
}

// A row of the weights. Rows beyond the last repeat it, so that no load needs a branch.
inline device const uchar* weight_row(constant MatMul& args, device const uchar* weights,
                                      uint expert, uint output) {
    ulong row = ulong(expert) * args.outputs + min(output, args.outputs - 1);
    return weights + row * args.row_bytes;
}
