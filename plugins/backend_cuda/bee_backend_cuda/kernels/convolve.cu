// ops.Convolve. Blocks take rows in x, and a thread takes one column.

#include "activations.cuh"
#include "tables.cuh"

// A row of `dynamic` has a factor for each tap, and each group of `size` columns.
KERNEL void convolve_rows(const Row *rows, const float *x, const float *base, const float *dynamic,
                          const float *residual, Sink out, int width, int taps, int size) {
    begin_kernel();
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    float sum = 0.0f;
    for (int tap = 0; tap < min(taps, rows[row].depth + 1); ++tap) {
        const float factor = dynamic[((u64(row) * taps + tap) * width + column) / size];
        sum = fmaf(base[tap * width + column] + factor, x[u64(row - tap) * width + column], sum);
    }
    out.store(row, column, residual ? sum + residual[u64(row) * width + column] : sum);
}
