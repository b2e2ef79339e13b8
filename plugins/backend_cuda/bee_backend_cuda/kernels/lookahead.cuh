// While a small kernel runs, the memory would stand idle. So its launch gets more blocks, from
// z = 1 on, which bring the weights of the next matmuls into the L2 cache.
#pragma once

#include "common.cuh"

struct Lookahead {
    static constexpr int LINE_BYTES = 128;

    struct {
        const u8 *bytes;
        int count;
    } runs[2];

    // True in the extra blocks, which have then done their work.
    DEVICE bool takes_block() const {
        if (blockIdx.z == 0) return false;
        await_earlier_kernels();  // Until then, those need the memory themselves.
        const int layer = gridDim.x * gridDim.y, threads = (gridDim.z - 1) * layer * blockDim.x;
        const int block = (blockIdx.z - 1) * layer + blockIdx.y * gridDim.x + blockIdx.x;
        UNROLL for (int i = 0; i < 2; ++i)
            for (int at = (block * blockDim.x + threadIdx.x) * LINE_BYTES; at < runs[i].count;
                 at += threads * LINE_BYTES)
                prefetch_line(runs[i].bytes + at);
        return true;
    }
};
