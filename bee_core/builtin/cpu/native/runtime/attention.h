// StoreKeys and Attention. See contracts/ops.py.
#ifndef BEE_ATTENTION_H
#define BEE_ATTENTION_H

#include "cache.h"

typedef struct {
    const bee_cache *cache;
    int layer;
    bee_value k, v, q, out;
    bee_value angles;  // Of width 0 without RoPE.
    bool adjacent;
    const float *key_norm, *query_norm;
    const float *key_scales, *query_scales;  // [head][channel], or NULL.
    float epsilon, scale;
    int group;   // Query heads for each KV head. 0 only stores.
    int window;  // 0 for none.
    bool causal, gated;
} bee_attention;

extern const bee_op_type bee_attention_type;

#endif
