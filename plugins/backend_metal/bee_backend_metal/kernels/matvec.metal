// The scalar matmul for decoding and verifying: up to ROWS input rows in one pass over the weights.
//
// Shape   A SIMD group takes 4 rows of the weights, and its lanes take neighbouring runs of each.
//         A code is decoded once for all the input rows, and an input is loaded once for the 4
//         outputs. No weight is scaled: a piece's sum of codes times inputs is.
// Grid    (tiles of ROWS rows, groups of 16 outputs), 128 threads. Tiles that read the same weights
//         are neighbours, and so share the cache.
// Bits    A sum is one chain of fma for each lane, then simd_sum, whatever ROWS is. That is what
//         makes decoding batch-invariant.
// Caller  Uses ROWS = 1 for experts, with each row's expert in `routes`.

#include "matmul.h"

#define OUTPUTS 4
#define SIMD_GROUPS (MATMUL_THREADS / LANES)

inline float dot_piece(thread const float4* codes, thread const float4* inputs) {
    float sum = 0.0f;
    UNROLL for (uint i = 0; i < 4; i++) {
        sum = fma(codes[i].y, inputs[i].y, fma(codes[i].x, inputs[i].x, sum));
        sum = fma(codes[i].w, inputs[i].w, fma(codes[i].z, inputs[i].z, sum));
    }
    return sum;
}

kernel void matvec(constant MatMul& args [[buffer(0)]],
                   device const uchar* weights [[buffer(1)]],
                   device const float4* x [[buffer(2)]],
                   device const float* biases [[buffer(3)]],
                   device const float* other [[buffer(4)]],
                   device const uint* routes [[buffer(5)]],
                   device float* out [[buffer(6)]],
                   uint3 place [[threadgroup_position_in_grid]],
                   uint index [[thread_index_in_threadgroup]],
                   uint simd_index [[simdgroup_index_in_threadgroup]],
                   uint lane [[thread_index_in_simdgroup]]) {
    threadgroup uint table[ENTRIES];
    stage_table(table, index);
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

    for (uint first = 0; first + lane < args.pieces / RUN; first += LANES) {
        UNROLL for (uint part = 0; part < RUN; part++) {
            uint piece = (first + lane) * RUN + part;
            float4 codes[OUTPUTS][4];
            float2 factors[OUTPUTS];
            UNROLL for (uint o = 0; o < OUTPUTS; o++) {
                factors[o] = decode(sources[o], piece, table, codes[o]);
            }
            UNROLL for (uint r = 0; r < ROWS; r++) {
                if (r > 0 && r >= count) continue;
                device const float4* own = inputs + (r * args.pieces + piece) * 4;
                float4 v[4] = {own[0], own[1], own[2], own[3]};
                float total = sum_of_four((v[0] + v[1]) + (v[2] + v[3]));
                UNROLL for (uint i = 0; i < 4; i++) v[i] *= PLACES;
                UNROLL for (uint o = 0; o < OUTPUTS; o++) {
                    sums[r][o] = fma(factors[o].x, dot_piece(codes[o], v), sums[r][o]);
                    if (HAS_OFFSET) sums[r][o] = fma(factors[o].y, total, sums[r][o]);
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
        finish(args, mine, expert, first_row + lane / OUTPUTS, output, biases, other, out);
    }
}
