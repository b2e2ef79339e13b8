// StoreKeys and Attention. See contracts/ops.py.
#ifndef BEE_ATTENTION_H
#define BEE_ATTENTION_H

#include "cache.h"

typedef struct {
    const bee_cache *cache;
    int layer, program_layer;  // Its number in the group, and among all cache layers.
    bee_value k, v, q, out;
    bee_value angles;  // Of width 0 without RoPE.
    bool adjacent;
    const float *key_norm, *query_norm, *value_norm, *sink_logits;
    const float *key_scales, *query_scales;  // [head][channel], or NULL.
    float epsilon, scale;
    float scale_strength;
    int scale_interval;  // 0 unless the scale grows with the position.
    int group;   // Query heads for each KV head. 0 only stores.
    int window;  // 0 for none.
    bool store, causal, gated;
} bee_attention;

extern const bee_op_type bee_attention_type;

#endif
