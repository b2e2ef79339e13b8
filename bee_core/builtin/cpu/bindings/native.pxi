# The declarations of native/runtime/.

from libc.stdint cimport int32_t, uint8_t, uint16_t, uint64_t


cdef extern from "weights/weights.h" nogil:
    const char *BEE_WEIGHT_KERNELS_CAPSULE

    ctypedef struct bee_matrix:
        const bee_weight_kernels *kernels
        const void *data
        size_t rows, columns

    ctypedef struct bee_weight_kernels:
        size_t (*packed_bytes)(const bee_matrix *)
        void (*pack)(const bee_matrix *, const void *, size_t, size_t)


cdef extern from "runtime/plan.h" nogil:
    const int BEE_PAGE

    ctypedef enum bee_activation:
        BEE_SILU, BEE_GELU, BEE_GELU_TANH, BEE_CLAMPED_SWIGLU
        BEE_ADD, BEE_MULTIPLY, BEE_MINIMUM, BEE_MAXIMUM, BEE_SOFT_CAP

    ctypedef struct bee_floats
    const bee_floats *bee_floats_named(const char *isa)

    ctypedef struct bee_pool
    ctypedef int bee_interrupted(void *) noexcept nogil
    bee_pool *bee_pool_open(int threads)
    void bee_pool_close(bee_pool *)
    void bee_pool_enter(bee_pool *, int threads, bee_interrupted *, void *context)
    bint bee_pool_leave(bee_pool *)

    ctypedef struct bee_value:
        float *data
        int width

    ctypedef struct bee_segment:
        int slot, start, count, first_row, seal_begin, seal_end, path_length
        bint branches, prompt
        const int32_t *parents
        const int32_t *pages
        const int32_t *path

    ctypedef struct bee_batch:
        int rows, wanted_rows, segment_count
        const bee_segment *segments
        const int32_t *tokens
        const int32_t *coordinates
        const int32_t *wanted
        const int32_t *depths
        const int32_t *owners

    ctypedef struct bee_arena:
        char *base
        size_t used

    ctypedef struct bee_step:
        bee_pool *pool
        const bee_floats *floats
        const bee_batch *batch
        bee_arena shared
        char *local
        size_t local_bytes

    ctypedef struct bee_op_type:
        const char *name
        void (*measure)(const void *op, int rows, bee_arena *shared, bee_arena *local)

    ctypedef struct bee_instruction:
        const bee_op_type *type
        void *op
        bint selected
        uint64_t nanoseconds

    void bee_plan_run(bee_instruction *, int length, const bee_step *)
    void bee_plan_commit(bee_instruction *, int length, const bee_step *)


cdef extern from "runtime/row_ops.h" nogil:
    const bee_op_type bee_embed_type, bee_norm_type, bee_copy_type, bee_compact_type
    const bee_op_type bee_angles_type, bee_custom_type, bee_elementwise_type, bee_hadamard_type
    const bee_op_type bee_convolve_type

    ctypedef struct bee_embed:
        bee_matrix table
        int placeholder
        bee_value out

    ctypedef struct bee_norm:
        bee_value x, residual, out
        const float *weight
        const float *bias
        float epsilon
        bint centred

    ctypedef struct bee_elementwise:
        bee_value x, y, out
        bee_activation function

    ctypedef struct bee_hadamard:
        bee_value x, out
        const float *signs_before
        const float *signs_after
        const int32_t *order
        int size

    ctypedef struct bee_convolve:
        bee_value x, dynamic, residual, out
        const float *base
        int taps, size

    ctypedef struct bee_copy:
        bee_value x, out
        int columns

    ctypedef struct bee_compact:
        bee_value x

    ctypedef struct bee_angles:
        const float *frequencies
        const uint8_t *axes
        float magnitude
        bee_value out

    ctypedef struct bee_custom:
        const bee_value *inputs
        int input_count
        bee_value out
        void *kernel
        void (*reference)(void *context, int rows) noexcept nogil
        void *context


cdef extern from "runtime/packing.h" nogil:
    void bee_touch(bee_pool *, char *first, int count, size_t page_bytes, bint write)
    void bee_pack(bee_pool *, const bee_matrix *, int count, const char *, size_t, int, int)


cdef extern from "runtime/dense_ops.h" nogil:
    const bee_op_type bee_matmul_type, bee_feed_forward_type, bee_experts_type

    ctypedef struct bee_linear:
        bee_matrix matrix
        const float *bias
        size_t stride

    ctypedef struct bee_matmul:
        bee_value x, residual
        int count
        bee_linear linears[8]
        bee_value outs[8]

    ctypedef struct bee_mlp:
        bee_linear gate, up, down
        bee_activation activation

    ctypedef struct bee_feed_forward:
        bee_value x, residual, out
        bee_mlp mlp

    ctypedef struct bee_experts:
        bee_value x, router_x, logits, residual, out
        bee_linear router, shared_gate
        const float *selection_bias
        const float *expert_scales
        const float *slots
        bee_mlp experts, shared
        int top_k
        bint sigmoid, streamed


cdef extern from "runtime/attention.h" nogil:
    const bee_op_type bee_attention_type

    ctypedef struct bee_codec:
        size_t page_bytes, query_bytes
        const void *context
        void *encode
        void *decode
        void *prepare
        void *score
        void *accumulate
        int basis_size
        const float *signs_before
        const float *signs_after

    ctypedef struct bee_cache:
        int layers, window_layers, heads, head_dim, blocks, slots, context, tail, recent
        int program_layers, ring
        bint paged, in_chunks
        bee_codec codecs[2]
        uint8_t *pages
        uint16_t *windows
        uint16_t *sinks

    int bee_paged(const bee_cache *, int index)

    ctypedef struct bee_attention:
        const bee_cache *cache
        int layer, program_layer, group, window, scale_interval
        bee_value k, v, q, out, angles
        const float *key_norm
        const float *query_norm
        const float *value_norm
        const float *sink_logits
        const float *key_scales
        const float *query_scales
        float epsilon, scale, scale_strength
        bint adjacent, store, causal, gated


cdef extern from "runtime/delta_rule.h" nogil:
    const bee_op_type bee_delta_rule_type

    ctypedef struct bee_delta_rule:
        bee_value qkv, z, beta, alpha, out
        int key_heads, value_heads, key_dim, value_dim, taps
        const float *convolution
        const float *decay
        const float *alpha_bias
        const float *norm
        float epsilon
        float *state
        size_t slot_floats
        float *journal
