// What the matmul kernels share: their arguments, and what is done to a finished sum.
//
// out = activation(x @ weights.T + biases), then plus or times `other`. So a residual, and the
// gate of an MLP, cost no dispatch of their own.

#include "common.h"
#include "activations.h"
#include "weights.h"

#define ADD 1
#define MULTIPLY 2

struct MatMul {
    uint rows;
    uint outputs;
    uint pieces;  // Of 16 columns.
    uint row_bytes;
    uint expert_rows;  // From one expert's first row to the next one's.
    uint has_biases;
    uint activation;
    uint join;
    // Not 0 for a bank of experts. A row is then a token's visit to one expert, and reads the
    // input row / fan.
    uint fan;
};

inline void finish(constant MatMul& args, float sum, uint expert, uint row, uint output,
                   device const float* biases, device const float* other, device float* out) {
    ulong at = ulong(row) * args.outputs + output;
    if (args.has_biases != 0) sum += biases[expert * args.outputs + output];
    sum = activate(sum, args.activation);
    if (args.join == ADD) sum += other[at];
    if (args.join == MULTIPLY) sum *= other[at];
    out[at] = sum;
}

// A row of the weights. Rows beyond the last repeat it, so that no load needs a branch.
inline device const uchar* weight_row(constant MatMul& args, device const uchar* weights,
                                      uint expert, uint output) {
    ulong row = ulong(expert) * args.expert_rows + min(output, args.outputs - 1);
    return weights + row * args.row_bytes;
}
