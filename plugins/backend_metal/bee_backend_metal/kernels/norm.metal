// RMS norm and layer norm. Grid (rows), 128 threads.
//
// The host supplies QUADS: whether the width is a multiple of 4, so that rows are read as float4.

#include "common.h"

#define ROW_THREADS 128

#if QUADS
typedef float4 Chunk;
#define CHUNK_SUM(x) sum_of_four(x)
#else
typedef float Chunk;
#define CHUNK_SUM(x) (x)
#endif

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
    uint has_residual;
    float epsilon;
};

kernel void norm_rows(constant Norming& args [[buffer(0)]],
                      device const Chunk* x [[buffer(1)]],
                      device const Chunk* gains [[buffer(2)]],
                      device const Chunk* biases [[buffer(3)]],
                      device const Chunk* residual [[buffer(4)]],
                      device Chunk* out [[buffer(5)]],
                      uint3 place [[threadgroup_position_in_grid]],
                      uint index [[thread_index_in_threadgroup]]) {
    threadgroup float partial[2 * ROW_THREADS / LANES];
    uint chunks = args.width / (QUADS ? 4 : 1);
    ulong first = ulong(place.x) * chunks;
    device const Chunk* row = x + first;
    float mean = 0.0f;
    if (args.centred != 0) {
        for (uint c = index; c < chunks; c += ROW_THREADS) mean += CHUNK_SUM(row[c]);
        mean = row_total(mean, partial + ROW_THREADS / LANES, index) / float(args.width);
    }
    float squares = 0.0f;
    for (uint c = index; c < chunks; c += ROW_THREADS) {
        squares += CHUNK_SUM((row[c] - mean) * (row[c] - mean));
    }
    float factor = rsqrt(row_total(squares, partial, index) / float(args.width) + args.epsilon);
    for (uint c = index; c < chunks; c += ROW_THREADS) {
        Chunk normed = (row[c] - mean) * factor * gains[c];
        if (args.has_biases != 0) normed += biases[c];
        out[first + c] = args.has_residual != 0 ? normed + residual[first + c] : normed;
    }
}
