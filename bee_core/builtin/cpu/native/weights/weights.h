// Matrix kernels for one weight type on one instruction set: all that the runtime sees of them.
//
// Use        Pack a matrix once. For each product, prepare every input row, then multiply ranges
//            of output rows on as many threads as there are. Nothing here allocates, starts a
//            thread or keeps state, and the tables live as long as the process.
// Invariance An output depends only on its weight row and its input row: it is the same, bit for
//            bit, at any `count` and for any split of the output rows.
// Shapes     Any number of rows; any number of columns that is a multiple of the type's block.
// Alignment  Packed weights, prepared inputs and scratch start at multiples of 64 bytes. Weights
//            read in place, float inputs and outputs need only their natural alignment.
#ifndef BEE_WEIGHTS_H
#define BEE_WEIGHTS_H

#include <stddef.h>
#include <stdint.h>

#define BEE_WEIGHT_KERNELS_CAPSULE "bee_weight_kernels"

typedef struct bee_weight_kernels bee_weight_kernels;

typedef struct {
    const bee_weight_kernels *kernels;
    const void *data;  // What `pack` wrote or, in place, the file's bytes.
    size_t rows;       // Outputs. Each expert is a matrix of its own.
    size_t columns;    // Inputs.
} bee_matrix;

struct bee_weight_kernels {
    // A range of rows begins at a multiple of this, and ends at one or at the last row. It is a
    // power of two, at most 64.
    size_t tile_rows;

    // Tables of one instruction set with equal formats can share their prepared inputs.
    int input_format;

    // The size of `matrix->data`, a multiple of 64 when packed. `data` is not read.
    size_t (*packed_bytes)(const bee_matrix *matrix);

    // Fill rows `begin` to `end` of `matrix->data` from `source`, which is row 0 in the file's
    // layout. NULL in a table that reads the file in place.
    void (*pack)(const bee_matrix *matrix, const void *source, size_t begin, size_t end);

    // The size of one prepared input row, a multiple of 64.
    size_t (*input_bytes)(size_t columns);

    void (*prepare)(const float *row, size_t columns, void *prepared);

    // The most that one thread's `multiply` needs, at any count.
    size_t (*scratch_bytes)(size_t columns);

    // out[i * out_stride + row] = weights[row] . inputs[i], for begin <= row < end and i < count.
    // `inputs` are prepared rows, `input_bytes` apart. Pass all of them in one call, and long
    // ranges: the kernels block for the caches and prefetch along the range.
    void (*multiply)(const bee_matrix *matrix, size_t begin, size_t end, const void *inputs,
                     size_t count, float *out, size_t out_stride, void *scratch);

    // One row of weights as `columns` floats.
    void (*read_row)(const bee_matrix *matrix, size_t row, float *out);

    const void *details;  // The kernels' own.
};

#endif
