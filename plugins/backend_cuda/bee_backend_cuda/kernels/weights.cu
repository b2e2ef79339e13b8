// Whole-matrix work on one weight type, FORMAT: repacking, expanding for cuBLAS, embedding.

#include "activations.cuh"
#include "tiles.cuh"

using F = FORMAT;

// GGUF rows to tiles. A block of 64 threads writes one step. Rows past `rows` become zero.
KERNEL void repack(const u8 *source, u8 *tiles, int rows, int columns, int row_bytes) {
    begin_kernel();
    const int step = blockIdx.y, row = blockIdx.x * 16 + threadIdx.x / 4;
    F::Row strip = {};
    if (row < rows)
        F::pack(source + u64(row) * row_bytes, Step<F>::column(step, threadIdx.x), columns, strip);
    u8 *target = tiles + (u64(blockIdx.x) * gridDim.y + step) * Step<F>::BYTES;
    Step<F>::store(target, row % 16, threadIdx.x % 4, strip);
}

// Tiles to float16 rows, with their columns in an operand's order. A warp expands one step.
KERNEL void expand_tiles(const u8 *tiles, const u32 *grid, u16 *out, int steps, int all_steps) {
    begin_kernel();
    const int index = blockIdx.x * (blockDim.x / 32) + warp_id();
    if (index >= all_steps) return;
    Step<F> step;
    step.load(tiles + u64(index) * Step<F>::BYTES);
    step.settle();
    const u64 pitch = steps * F::PIECES * 32;
    u16 *upper = out + (index / steps * 16 + lane_id() / 4) * pitch;
    upper += index % steps * F::PIECES * 32 + lane_id() % 4 * 8;
    UNROLL for (int piece = 0; piece < F::PIECES; ++piece) {
        Pair a[4], b[4];
        F::expand(step.upper, piece, grid, a);
        F::expand(step.lower, piece, grid, b);
        write(upper + 32 * piece, make_uint4(a[0], a[1], a[2], a[3]));
        write(upper + 8 * pitch + 32 * piece, make_uint4(b[0], b[1], b[2], b[3]));
    }
}

// One strip of a GGUF row, from column `first` on, to float32.
DEVICE void expand_strip(const u8 *row, int first, int columns, const u32 *grid, float *out) {
    F::Row strip = {};
    F::pack(row, first, columns, strip);
    UNROLL for (int piece = 0; piece < F::PIECES; ++piece) {
        Pair pairs[4];
        F::expand(strip, piece, grid, pairs);
        UNROLL for (int i = 0; i < 8; ++i)
            if (const int column = first + 8 * piece + i; column < columns)
                out[column] = from_half(pairs[i / 2] >> i % 2 * 16);
    }
}

// If there are `tokens`, the rows of those that are -1 are already in place.
KERNEL void embed(const u8 *source, const int *tokens, const u32 *grid, float *out, int columns,
                  int row_bytes) {
    begin_kernel();
    const u64 row = blockIdx.x;
    const int first = (blockIdx.y * blockDim.x + threadIdx.x) * 8 * F::PIECES;
    if (first >= columns || (tokens && tokens[row] < 0)) return;
    expand_strip(source + row * row_bytes, first, columns, grid, out + row * columns);
}

struct FeedBack {
    const int *tokens;
    const float *logits, *state, *given_embedding, *given_state;
    float *embedding, *next_state;
    const u8 *table;
    const u32 *grid;
    int row_bytes, table_rows, columns;
};

// The op of that name. A block takes a row.
KERNEL void __launch_bounds__(512) feed_back(FeedBack job) {
    begin_kernel();
    const u64 at = u64(blockIdx.x) * job.columns;
    const bool follows = job.tokens[blockIdx.x] < 0;
    const float *state = follows ? job.state + at - job.columns : job.given_state + at;
    UNROLL_BY(8) for (int i = threadIdx.x; i < job.columns; i += blockDim.x) {
        job.next_state[at + i] = state[i];
        if (!follows) job.embedding[at + i] = job.given_embedding[at + i];
    }
    if (!follows) return;
    const float *logits = job.logits + u64(blockIdx.x - 1) * job.table_rows;
    u64 best = 0;
    UNROLL_BY(16) for (int i = threadIdx.x; i < job.table_rows; i += blockDim.x)
        best = max(best, u64(sort_key(logits[i])) << 32 | ~u32(i));
    const u8 *row = job.table + u64(~u32(block_max(best))) * job.row_bytes;
    for (int first = threadIdx.x * 8 * F::PIECES; first < job.columns;
         first += blockDim.x * 8 * F::PIECES)
        expand_strip(row, first, job.columns, job.grid, job.embedding + at);
}
