// The product for decoding and verifying: up to ROWS input rows in one pass over the weights.
//
// Shape   A SIMD group takes 4 rows of the weights. Its lanes take 32 neighbouring pieces of each,
//         so a step reads 512 consecutive weights of a row. A weight is decoded once for all the
//         input rows, and an input is loaded once for the 4 outputs. There is no barrier.
// Grid    (tiles of ROWS rows, groups of 8 outputs), 64 threads. Tiles that read the same weights
//         are neighbours, and so share the cache.
// Bits    A sum is one chain of fma for each lane, then simd_sum, whatever ROWS is. That is what
//         makes decoding batch-invariant.
// Caller  Uses ROWS = 1 for experts, with each row's expert in `routes`.

#include "matmul.h"

#define OUTPUTS 4
#define SIMD_GROUPS 2

kernel void matvec(constant MatMul& args [[buffer(0)]],
                   device const uchar* weights [[buffer(1)]],
                   device const float4* x [[buffer(2)]],
                   device const float* biases [[buffer(3)]],
                   device const float* other [[buffer(4)]],
                   device const uint* routes [[buffer(5)]],
                   device float* out [[buffer(6)]],
                   uint3 place [[threadgroup_position_in_grid]],
                   uint simd_index [[simdgroup_index_in_threadgroup]],
                   uint lane [[thread_index_in_simdgroup]]) {
    uint first_row = place.x * ROWS;
    uint first_output = (place.y * SIMD_GROUPS + simd_index) * OUTPUTS;
    uint count = min(uint(ROWS), args.rows - first_row);
    uint expert = args.fan != 0 ? routes[first_row] : 0;
    device const float4* inputs = x + ulong(first_row / max(args.fan, 1u)) * args.pieces * 4;

    device const uchar* sources[OUTPUTS];
    float sums[ROWS][OUTPUTS];
    UNROLL for (uint o = 0; o < OUTPUTS; o++) {
        sources[o] = weight_row(args, weights, expert, first_output + o);
        UNROLL for (uint r = 0; r < ROWS; r++) sums[r][o] = 0.0f;
    }

    for (uint piece = lane; piece < args.pieces; piece += LANES) {
        float4 w[OUTPUTS][4];
        UNROLL for (uint o = 0; o < OUTPUTS; o++) decode(sources[o], piece, w[o]);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            if (r > 0 && r >= count) continue;
            UNROLL for (uint i = 0; i < 4; i++) {
                float4 v = inputs[(r * args.pieces + piece) * 4 + i];
                UNROLL for (uint o = 0; o < OUTPUTS; o++) {
                    float sum = fma(w[o][i].y, v.y, fma(w[o][i].x, v.x, sums[r][o]));
                    sums[r][o] = fma(w[o][i].w, v.w, fma(w[o][i].z, v.z, sum));
                }
            }
        }
    }

    // Each lane keeps one of the totals, and finishes it.
    float mine = 0.0f;
    UNROLL for (uint r = 0; r < ROWS; r++) {
        if (r >= count) continue;
        UNROLL for (uint o = 0; o < OUTPUTS; o++) {
            float total = simd_sum(sums[r][o]);
            if (lane == r * OUTPUTS + o) mine = total;
        }
    }
    uint output = first_output + lane % OUTPUTS;
    if (lane / OUTPUTS < count && output < args.outputs) {
        finish(args, mine, first_row + lane / OUTPUTS, output, biases, other, out);
    }
}
