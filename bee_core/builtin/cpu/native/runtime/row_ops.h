// Ops that write each row on its own and multiply by no matrix. See contracts/ops.py.
#ifndef BEE_ROW_OPS_H
#define BEE_ROW_OPS_H

#include "plan.h"
#include "weights/weights.h"

// Rows whose token is -1 take `placeholder`. If that is -1 too, the caller has filled them.
typedef struct {
    bee_matrix table;
    int placeholder;
    bee_value out;
} bee_embed;

typedef struct {
    bee_value x, residual, out;
    const float *weight, *bias;
    float epsilon;
    bool centred;
} bee_norm;

// A `y` of width 0 is one row for all.
typedef struct {
    bee_value x, y, out;
    bee_activation function;
} bee_elementwise;

// `signs_after` includes 1 / sqrt(size). `order` may be NULL.
typedef struct {
    bee_value x, out;
    const float *signs_before, *signs_after;
    const int32_t *order;
    int size;
} bee_hadamard;

// It reads the rows before its own, so it must see them all.
typedef struct {
    bee_value x, dynamic, residual, out;
    const float *base;
    int taps, size;
} bee_convolve;

// `columns` of each row. Either side may be wider, and point at the first that is meant.
typedef struct {
    bee_value x, out;
    int columns;
} bee_copy;

// Move the wanted rows to the top.
typedef struct {
    bee_value x;
} bee_compact;

// Each row's rotary cosines, then its sines: computed once for all the layers that share them.
typedef struct {
    const float *frequencies;
    const uint8_t *axes;
    float magnitude;
    bee_value out;
} bee_angles;

// A plugin's op: `kernel` for each row or, without one, `reference` once for them all.
typedef void bee_custom_kernel(const float *const *inputs, float *out);
typedef struct {
    const bee_value *inputs;
    int input_count;
    bee_value out;
    bee_custom_kernel *kernel;
    void (*reference)(void *context, int rows);
    void *context;
} bee_custom;

extern const bee_op_type bee_embed_type, bee_norm_type, bee_copy_type, bee_compact_type,
    bee_angles_type, bee_custom_type, bee_elementwise_type, bee_hadamard_type, bee_convolve_type;

#endif
