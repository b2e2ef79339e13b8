// The matmul for decoding and verifying on SIMD-group matrices: ROWS is 8 or 16.
//
// Shape   A threadgroup makes 16 outputs, and its 4 SIMD groups share the columns. Each multiplies
//         [8 outputs, 8 columns] by [8 columns, 8 rows]. A lane holds two elements of each matrix
//         and fills them itself, so nothing passes through threadgroup memory until the sums.
//         Which 8 columns meet in one multiplication is free: they are columns j and 8 + j of four
//         pieces, so that a lane decodes whole pieces and loads inputs as float4.
// Grid    (tiles of ROWS rows, groups of 16 outputs), 128 threads.
// Bits    One row takes the same multiplications as 16, so decoding is batch-invariant.
// Error   Operands and sums are float.
// Caller  Never uses it for experts, whose rows share no weights.

#include "matmul.h"

#define OUTPUT_TILES 2
#define OUTPUTS (8 * OUTPUT_TILES)
#define ROW_TILES (ROWS / 8)
#define SIMD_GROUPS (MATMUL_THREADS / LANES)
#define MAY_OVERRUN (BLOCK_VALUES % (4 * RUN * PIECE) != 0)  // A SIMD group takes four runs.

kernel void matvec_matrix(constant MatMul& args [[buffer(0)]],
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
    threadgroup float partial[SIMD_GROUPS * ROWS * OUTPUTS];
    stage_table(table, index);
    uint first_row = place.x * ROWS, first_output = place.y * OUTPUTS;
    // Apple's GPUs give this lane the elements (down, 2 * across) and (down, 2 * across + 1).
    uint down = lane / 16 * 4 + lane / 2 % 4, across = lane / 8 % 2 * 2 + lane % 2;

    device const uchar* sources[OUTPUT_TILES];
    device const float4* inputs[2 * ROW_TILES];
    simdgroup_float8x8 sums[ROW_TILES][OUTPUT_TILES];
    UNROLL for (uint o = 0; o < OUTPUT_TILES; o++) {
        sources[o] = weight_row(args, weights, 0, first_output + 8 * o + down);
        UNROLL for (uint t = 0; t < ROW_TILES; t++) {
            sums[t][o] = make_filled_simdgroup_matrix<float, 8>(0.0f);
        }
    }
    UNROLL for (uint i = 0; i < 2 * ROW_TILES; i++) {
        uint row = min(first_row + i / 2 * 8 + 2 * across + i % 2, args.rows - 1);
        inputs[i] = x + ulong(row) * args.pieces * 4 + down % 2 * 2;
    }

    uint runs = args.pieces / RUN;
    for (uint first = 0; first + 4 * simd_index < runs; first += 4 * SIMD_GROUPS) {
        uint weight_run = first + 4 * simd_index + across;
        uint input_run = first + 4 * simd_index + down / 2;
        // Beyond the row's end, the first weights are read again and meet inputs of zero.
        bool is_beyond = MAY_OVERRUN && input_run >= runs;
        if (MAY_OVERRUN && weight_run >= runs) weight_run = 0;
        UNROLL for (uint part = 0; part < RUN; part++) {
            float4 w[OUTPUT_TILES][4], v[2 * ROW_TILES][2];
            UNROLL for (uint o = 0; o < OUTPUT_TILES; o++) {
                expand(sources[o], weight_run * RUN + part, table, w[o]);
            }
            UNROLL for (uint i = 0; i < 2 * ROW_TILES; i++) {
                device const float4* own = inputs[i] + 4 * (input_run * RUN + part);
                v[i][0] = is_beyond ? float4(0.0f) : own[0];
                v[i][1] = is_beyond ? float4(0.0f) : own[1];
            }
            UNROLL for (uint j = 0; j < 8; j++) {
                simdgroup_float8x8 left, right;
                UNROLL for (uint o = 0; o < OUTPUT_TILES; o++) {
                    left.thread_elements()[0] = w[o][j / 4][j % 4];
                    left.thread_elements()[1] = w[o][2 + j / 4][j % 4];
                    UNROLL for (uint t = 0; t < ROW_TILES; t++) {
                        right.thread_elements()[0] = v[2 * t][j / 4][j % 4];
                        right.thread_elements()[1] = v[2 * t + 1][j / 4][j % 4];
                        simdgroup_multiply_accumulate(sums[t][o], left, right, sums[t][o]);
                    }
                }
            }
        }
    }

    UNROLL for (uint t = 0; t < ROW_TILES; t++) {
        UNROLL for (uint o = 0; o < OUTPUT_TILES; o++) {
            uint at = (simd_index * ROWS + 8 * t + 2 * across) * OUTPUTS + 8 * o + down;
            partial[at] = sums[t][o].thread_elements()[0];
            partial[at + OUTPUTS] = sums[t][o].thread_elements()[1];
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = index; i < ROWS * OUTPUTS; i += MATMUL_THREADS) {
        uint row = first_row + i / OUTPUTS, output = first_output + i % OUTPUTS;
        if (row >= args.rows || output >= args.outputs) continue;
        float sum = 0.0f;
        UNROLL for (uint s = 0; s < SIMD_GROUPS; s++) sum += partial[s * ROWS * OUTPUTS + i];
        finish(args, sum, 0, row, output, biases, other, out);
    }
}
