// Kernels that treat each row by itself: norms, copies, and what follows a cuBLAS product.
// Blocks take rows in x, and a thread takes eight columns.

#include "activations.cuh"

DEVICE int first_column() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

// RMS or layer norm. One block holds the whole row.
KERNEL void __launch_bounds__(1024)
    norm_rows(const float *x, const float *weight, const float *bias, Sink out, int width,
              float epsilon, int centred) {
    admit_next_kernel();
    const int column = first_column();
    Eight weights(weight, column, width), biases(bias, column, width);
    await_earlier_kernels();
    Eight values(x + u64(blockIdx.x) * width, column, width);
    if (centred) {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < 8; ++i) sum += values[i];
        const float mean = block_sum(sum) / width;
        UNROLL for (int i = 0; i < 8; ++i) values[i] -= column + i < width ? mean : 0.0f;
    }
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(values[i], values[i], squares);
    const float factor = rsqrtf(block_sum(squares) / width + epsilon);
    UNROLL for (int i = 0; i < 8; ++i) values[i] = fmaf(values[i] * factor, weights[i], biases[i]);
    out.store(blockIdx.x, column, width, values);
}

// Row r of `out` is row `chosen[r]` of x, or row r.
KERNEL void copy_rows(const float *x, const int *chosen, Sink out, int width) {
    admit_next_kernel();
    const int source = chosen ? chosen[blockIdx.x] : blockIdx.x;
    await_earlier_kernels();
    Eight values(x + u64(source) * width, first_column(), width);
    out.store(blockIdx.x, first_column(), width, values);
}

struct Term {
    const float *values;
    const float *bias;

    DEVICE Eight load(int width) const {
        Eight sum(values + u64(blockIdx.x) * width, first_column(), width);
        if (!bias) return sum;
        Eight biases(bias, first_column(), width);
        UNROLL for (int i = 0; i < 8; ++i) sum[i] += biases[i];
        return sum;
    }
};

// activation(first) * second + residual, where the last two may be absent.
KERNEL void finish_rows(Term first, Term second, const float *residual, Sink out, int width,
                        int activation) {
    begin_kernel();
    Eight values = first.load(width), factors = second.values ? second.load(width) : values;
    Eight residuals(residual ? residual + u64(blockIdx.x) * width : nullptr, first_column(), width);
    UNROLL for (int i = 0; i < 8; ++i)
        values[i] =
            activate(activation, values[i]) * (second.values ? factors[i] : 1.0f) + residuals[i];
    out.store(blockIdx.x, first_column(), width, values);
}
