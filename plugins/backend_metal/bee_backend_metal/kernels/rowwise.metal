// Norms and copies. Grid (rows), ROW_THREADS threads.

#include "common.h"

#define ROW_THREADS 128

// The sum over the threadgroup, in every thread. Each call needs its own `partial`.
inline float row_total(float x, threadgroup float* partial, uint index) {
    float sum = simd_sum(x);
    if (index % LANES == 0) partial[index / LANES] = sum;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return (partial[0] + partial[1]) + (partial[2] + partial[3]);
}

struct Norming {
    uint width;
    uint centred;
    uint has_biases;
    float epsilon;
};

kernel void norm_rows(constant Norming& args [[buffer(0)]],
                      device const float* x [[buffer(1)]],
                      device const float* gains [[buffer(2)]],
                      device const float* biases [[buffer(3)]],
                      device float* out [[buffer(4)]],
                      uint3 place [[threadgroup_position_in_grid]],
                      uint index [[thread_index_in_threadgroup]]) {
    threadgroup float partial[2 * ROW_THREADS / LANES];
    device const float* row = x + ulong(place.x) * args.width;
    float mean = 0.0f;
    if (args.centred != 0) {
        for (uint c = index; c < args.width; c += ROW_THREADS) mean += row[c];
        mean = row_total(mean, partial + ROW_THREADS / LANES, index) / float(args.width);
    }
    float squares = 0.0f;
    for (uint c = index; c < args.width; c += ROW_THREADS) {
        squares = fma(row[c] - mean, row[c] - mean, squares);
    }
    float factor = rsqrt(row_total(squares, partial, index) / float(args.width) + args.epsilon);
    for (uint c = index; c < args.width; c += ROW_THREADS) {
        float normed = (row[c] - mean) * factor * gains[c];
        out[ulong(place.x) * args.width + c] = args.has_biases != 0 ? normed + biases[c] : normed;
    }
}

struct Copying {
    uint width;
    uint out_width;
    uint out_column;
    uint picks;  // Whether row r comes from row wanted[r].
};

kernel void copy_rows(constant Copying& args [[buffer(0)]],
                      device const float* x [[buffer(1)]],
                      device const uint* wanted [[buffer(2)]],
                      device float* out [[buffer(3)]],
                      uint3 place [[threadgroup_position_in_grid]],
                      uint index [[thread_index_in_threadgroup]]) {
    device const float* row = x + ulong(args.picks != 0 ? wanted[place.x] : place.x) * args.width;
    device float* target = out + ulong(place.x) * args.out_width + args.out_column;
    for (uint c = index; c < args.width; c += ROW_THREADS) target[c] = row[c];
}
