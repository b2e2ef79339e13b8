// A causal convolution down each segment's rows, whose taps vary by row and by group of columns.
// Grid (rows, groups of 128 columns), a thread for a column.

#include "common.h"
#include "tables.h"

#define THREADS 128

struct Convolving {
    uint width;
    uint taps;
    uint group_size;
    uint has_residual;
};

kernel void convolve_rows(constant Convolving& args [[buffer(0)]],
                          device const float* x [[buffer(1)]],
                          device const float* fixed_taps [[buffer(2)]],
                          device const float* dynamic_taps [[buffer(3)]],
                          device const float* residual [[buffer(4)]],
                          device const Row* rows [[buffer(5)]],
                          device float* out [[buffer(6)]],
                          uint3 place [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
    uint column = place.y * THREADS + index, groups = args.width / args.group_size;
    if (column >= args.width) return;
    ulong row = place.x, at = row * args.width + column;
    float sum = 0.0f;
    for (uint back = 0; back < min(args.taps, uint(rows[row].depth) + 1); back++) {
        float own = dynamic_taps[(row * args.taps + back) * groups + column / args.group_size];
        sum = fma(fixed_taps[back * args.width + column] + own, x[at - back * args.width], sum);
    }
    out[at] = args.has_residual != 0 ? sum + residual[at] : sum;
}
