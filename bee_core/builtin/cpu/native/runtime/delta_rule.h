// Gated DeltaNet. See DeltaRule in contracts/ops.py.
//
// State    For each slot: the matrices, as [value head][strip][key_dim][BEE_STRIP], then the
//          convolution's history, as [taps - 1][channels], oldest first.
// Drafts   leave the state alone. Their inputs go to a journal, and a commit runs the accepted ones
//          through the same code as rows that commit as they run.
#ifndef BEE_DELTA_RULE_H
#define BEE_DELTA_RULE_H

#include "plan.h"

enum { BEE_MAX_TAPS = 16 };

typedef struct {
    bee_value qkv, z, beta, alpha, out;
    int key_heads, value_heads, key_dim, value_dim, taps;
    const float *convolution;  // [taps][channels]
    const float *decay, *alpha_bias, *norm;
    float epsilon;
    float *state;        // Slot 0's.
    size_t slot_floats;  // From one slot's state to the next one's.
    float *journal;      // [row of the batch][qkv, beta, alpha]
} bee_delta_rule;

extern const bee_op_type bee_delta_rule_type;

#endif
