// A plugin's own op, from its fragment. A block takes one row. docs/cuda.md describes a fragment.

#include "common.cuh"
#include "op_fragment.cuh"

constexpr int INPUTS = sizeof(INPUT_WIDTHS) / sizeof(int);

struct Inputs {
    const float *values[INPUTS];
};

KERNEL void custom(Inputs inputs, float *out) {
    begin_kernel();
    const float *rows[INPUTS];
    UNROLL for (int i = 0; i < INPUTS; ++i)
        rows[i] = inputs.values[i] + u64(blockIdx.x) * INPUT_WIDTHS[i];
    apply(rows, out + u64(blockIdx.x) * WIDTH);
}
