// MatMul, FeedForward and Experts. See contracts/ops.py.
#ifndef BEE_DENSE_OPS_H
#define BEE_DENSE_OPS_H

#include "products.h"

typedef struct {
    bee_value x, residual;
    int count;  // At most BEE_MAX_FORMS.
    bee_linear linears[BEE_MAX_FORMS];
    bee_value outs[BEE_MAX_FORMS];
} bee_matmul;

typedef struct {
    bee_linear gate, up, down;
    bee_activation activation;
} bee_mlp;

typedef struct {
    bee_value x, residual, out;
    bee_mlp mlp;
} bee_feed_forward;

typedef struct {
    bee_value x, router_x, residual, out;
    bee_value logits;  // In place of a router.
    bee_linear router, shared_gate;
    const float *selection_bias, *expert_scales, *slots;
    bool sigmoid;
    bee_mlp experts;  // The first of them. The others' matrices follow it.
    bee_mlp shared;
    int top_k;
    bool streamed;  // The experts are a mapped file that does not fit in memory.
} bee_experts;

extern const bee_op_type bee_matmul_type, bee_feed_forward_type, bee_experts_type;

// An MLP as two products and the input between them.
typedef struct {
    bee_product widen, narrow;
    bee_input hidden;
} bee_mlp_stages;

void bee_lay_out_mlp(bee_mlp_stages *stages, const bee_mlp *mlp, bee_input *x, bee_value out,
                     bee_arena *shared);
void bee_measure_mlp(const bee_mlp_stages *stages, bee_arena *local);

#endif
