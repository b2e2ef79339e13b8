// The matmul for prefill, on SIMD-group matrices; and the embedding lookup.
//
// Shape   A threadgroup makes 32 rows by 64 outputs, 32 columns at a step. Its 128 threads each
//         decode one piece of the weights and fetch 8 inputs into threadgroup memory. Each SIMD
//         group then multiplies 16 rows by 32 outputs.
// Grid    (tiles of 32 rows, groups of 64 outputs), 128 threads.
// Error   Both operands are rounded to half, with overflow clamped. Sums are float.
// Caller  For experts, gives in `routes` the tiles that experts.metal's `gather` makes.

#include "matmul.h"
#include "expert_tiles.h"

#define TILE_OUTPUTS 64
#define STEP 32
#define PITCH 40  // Of a staged row, in halves: the padding spreads rows over the memory's banks.

kernel void matmul(constant MatMul& args [[buffer(0)]],
                   device const uchar* weights [[buffer(1)]],
                   device const float4* x [[buffer(2)]],
                   device const float* biases [[buffer(3)]],
                   device const float* other [[buffer(4)]],
                   device const ExpertTile* routes [[buffer(5)]],
                   device float* out [[buffer(6)]],
                   uint3 place [[threadgroup_position_in_grid]],
                   uint index [[thread_index_in_threadgroup]],
                   uint simd_index [[simdgroup_index_in_threadgroup]]) {
    // First the two operands, and at the end the sums.
    threadgroup float4 staged[TILE_ROWS * TILE_OUTPUTS / 4];
    threadgroup half* staged_weights = (threadgroup half*)staged;
    threadgroup half* staged_inputs = staged_weights + TILE_OUTPUTS * PITCH;
    threadgroup float* staged_sums = (threadgroup float*)staged;

    threadgroup uint table[ENTRIES];
    stage_table(table, index);

    bool routed = args.fan != 0;
    uint first_row = place.x * TILE_ROWS;
    uint first_output = place.y * TILE_OUTPUTS;
    uint count = routed ? routes[place.x].count : min(uint(TILE_ROWS), args.rows - first_row);
    if (count == 0) return;

    uint member = min(index / 4, count - 1);
    uint row = routed ? routes[place.x].rows[member] : first_row + member;
    uint expert = routed ? routes[place.x].expert : 0;
    device const uchar* source = weight_row(args, weights, expert, first_output + index / 2);
    device const float4* input = x + ulong(row / max(args.fan, 1u)) * args.pieces * 4;
    threadgroup half4* my_weights =
        (threadgroup half4*)(staged_weights + index / 2 * PITCH + index % 2 * PIECE);
    threadgroup half4* my_inputs =
        (threadgroup half4*)(staged_inputs + index / 4 * PITCH + index % 4 * 8);

    uint own_row = simd_index / 2 * 16;
    uint own_output = simd_index % 2 * 32;
    simdgroup_float8x8 sums[8];
    UNROLL for (uint i = 0; i < 8; i++) sums[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);

    for (uint first_piece = 0; first_piece < args.pieces; first_piece += STEP / PIECE) {
        // An odd last piece is read twice, and meets inputs of zero the second time.
        float4 w[4];
        expand(source, min(first_piece + index % 2, args.pieces - 1), table, w);
        UNROLL for (uint i = 0; i < 4; i++) my_weights[i] = clamped_half4(w[i]);
        UNROLL for (uint i = 0; i < 2; i++) {
            uint at = first_piece * 4 + index % 4 * 2 + i;
            my_inputs[i] = clamped_half4(at < args.pieces * 4 ? input[at] : float4(0.0f));
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        if (own_row < count) {
            UNROLL for (uint k = 0; k < STEP; k += 8) {
                simdgroup_half8x8 upper, lower, columns;
                simdgroup_load(upper, staged_inputs + own_row * PITCH + k, PITCH);
                simdgroup_load(lower, staged_inputs + (own_row + 8) * PITCH + k, PITCH);
                UNROLL for (uint i = 0; i < 4; i++) {
                    threadgroup const half* corner = staged_weights + (own_output + 8 * i) * PITCH;
                    simdgroup_load(columns, corner + k, PITCH, ulong2(0, 0), true);
                    simdgroup_multiply_accumulate(sums[i], upper, columns, sums[i]);
                    simdgroup_multiply_accumulate(sums[4 + i], lower, columns, sums[4 + i]);
                }
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    UNROLL for (uint i = 0; i < 8; i++) {
        uint corner = (own_row + i / 4 * 8) * TILE_OUTPUTS + own_output + i % 4 * 8;
        simdgroup_store(sums[i], staged_sums + corner, TILE_OUTPUTS);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (index / 4 >= count) return;
    for (uint o = index % 4; o < TILE_OUTPUTS && first_output + o < args.outputs; o += 4) {
        float sum = staged_sums[member * TILE_OUTPUTS + o];
        finish(args, sum, expert, row, first_output + o, biases, other, out);
    }
}

struct Lookup {
    uint pieces;
    uint row_bytes;
};

// The host copies each token's row of the table into `entries`, so that the table is never wired.
// It has filled `out` already where the token is negative. Grid (rows), 128 threads.
kernel void embed(constant Lookup& args [[buffer(0)]],
                  device const uchar* entries [[buffer(1)]],
                  device const int* tokens [[buffer(2)]],
                  device float4* out [[buffer(3)]],
                  uint3 place [[threadgroup_position_in_grid]],
                  uint index [[thread_index_in_threadgroup]]) {
    threadgroup uint table[ENTRIES];
    stage_table(table, index);
    if (tokens[place.x] < 0) return;
    device float4* row = out + ulong(place.x) * args.pieces * 4;
    for (uint piece = index; piece < args.pieces; piece += MATMUL_THREADS) {
        float4 w[4];
        expand(entries + ulong(place.x) * args.row_bytes, piece, table, w);
        UNROLL for (uint i = 0; i < 4; i++) row[4 * piece + i] = w[i];
    }
}
