// The Walsh-Hadamard transform of each run of SIZE columns, between two sets of signs.
// Grid (rows, runs), 128 threads. The host supplies SIZE, a power of two.

#include "common.h"

#define THREADS 128

struct Rotating {
    uint width;
    uint has_order;
};

kernel void hadamard(constant Rotating& args [[buffer(0)]],
                     device const float* x [[buffer(1)]],
                     device const uint* order [[buffer(2)]],
                     device const float* signs_before [[buffer(3)]],
                     device const float* signs_after [[buffer(4)]],
                     device float* out [[buffer(5)]],
                     uint3 place [[threadgroup_position_in_grid]],
                     uint index [[thread_index_in_threadgroup]]) {
    threadgroup float run[SIZE];
    ulong row = ulong(place.x) * args.width;
    uint first = place.y * SIZE;
    for (uint i = index; i < SIZE; i += THREADS) {
        uint column = args.has_order != 0 ? order[first + i] : first + i;
        run[i] = x[row + column] * signs_before[first + i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint span = 1; span < SIZE; span *= 2) {
        for (uint pair = index; pair < SIZE / 2; pair += THREADS) butterfly(run, pair, span);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    for (uint i = index; i < SIZE; i += THREADS) {
        out[row + first + i] = run[i] * rsqrt(float(SIZE)) * signs_after[first + i];
    }
}
