// Gated DeltaNet. The host supplies KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM and TAPS.
//
// State   For each slot: S as [value head][value channel][key channel], then the convolution's
//         last TAPS - 1 inputs, oldest first.
// Replay  A buffer with, for each row: q, k and v after the convolution; the convolution's input;
//         and each value head's decay and beta. Committing a draft reads nothing else.
// Walk    One path down a segment. A tree takes a walk for each leaf, and none changes the state.

#include "common.h"
#include "tables.h"

#define KEY_CHANNELS (KEY_HEADS * KEY_DIM)
#define COLUMNS (VALUE_HEADS * VALUE_DIM)
#define CHANNELS (2 * KEY_CHANNELS + COLUMNS)
#define HISTORY_AT (COLUMNS * KEY_DIM)
#define STATE_FLOATS (HISTORY_AT + (TAPS - 1) * CHANNELS)
#define GATES_AT (2 * CHANNELS)
#define REPLAY_FLOATS ((GATES_AT + 2 * VALUE_HEADS + 3) / 4 * 4)
#define QUADS (KEY_DIM / 16)  // The float4 of a column that one of its four lanes holds.

struct Walk {
    int slot;
    int start;
    int first_row;
    int path;
    int length;
    int first_output;  // Rows above this depth have their output from another walk.
    int commits;
};

struct Delta {
    float epsilon;
};

inline float softplus(float x) {
    float small = exp(-fabs(x));
    return max(x, 0.0f) + (small < 1.0e-3f ? small - 0.5f * small * small : log(1.0f + small));
}

// Fill the replay buffer. Grid (rows, heads of q, k and v), 32 threads.
kernel void convolve(constant Delta& args [[buffer(0)]],
                     device const float* qkv [[buffer(1)]],
                     device const float* beta [[buffer(2)]],
                     device const float* alpha [[buffer(3)]],
                     device const float* taps [[buffer(4)]],
                     device const float* decay [[buffer(5)]],
                     device const float* alpha_bias [[buffer(6)]],
                     device const float* states [[buffer(7)]],
                     device const Segment* segments [[buffer(8)]],
                     device const Row* rows [[buffer(9)]],
                     device const int* lists [[buffer(10)]],
                     device float* replay [[buffer(11)]],
                     uint3 place [[threadgroup_position_in_grid]],
                     uint lane [[thread_index_in_simdgroup]]) {
    device const Row* row = rows + place.x;
    device const Segment* segment = segments + row->segment;
    device const float* history = states + ulong(segment->slot) * STATE_FLOATS + HISTORY_AT;
    device const float* inputs[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
        int depth = row->depth - (TAPS - 1) + tap;
        inputs[tap] = depth < 0
            ? history + (TAPS - 1 + depth) * CHANNELS
            : qkv + ulong(segment->first_row + on_path(lists, row->path, depth)) * CHANNELS;
    }

    bool is_value = place.y >= 2 * KEY_HEADS;
    uint head = is_value ? place.y - 2 * KEY_HEADS : place.y;
    uint first = is_value ? 2 * KEY_CHANNELS + head * VALUE_DIM : head * KEY_DIM;
    uint stop = first + (is_value ? VALUE_DIM : KEY_DIM);
    device float* entry = replay + ulong(place.x) * REPLAY_FLOATS;
    float squares = 0.0f;
    for (uint c = first + lane; c < stop; c += LANES) {
        float sum = 0.0f;
        UNROLL for (uint t = 0; t < TAPS; t++) sum = fma(inputs[t][c], taps[c * TAPS + t], sum);
        float mixed = silu(sum);
        squares = fma(mixed, mixed, squares);
        entry[c] = mixed;
        entry[CHANNELS + c] = inputs[TAPS - 1][c];
    }
    if (!is_value) {
        float factor = rsqrt(simd_sum(squares) + 1.0e-6f);
        if (head < KEY_HEADS) factor *= rsqrt(float(KEY_DIM));
        for (uint c = first + lane; c < stop; c += LANES) entry[c] *= factor;
    } else if (lane == 0) {
        ulong at = ulong(place.x) * VALUE_HEADS + head;
        entry[GATES_AT + 2 * head] = exp(decay[head] * softplus(alpha[at] + alpha_bias[head]));
        entry[GATES_AT + 2 * head + 1] = logistic(beta[at]);
    }
}

inline float across_column(float4 x) {
    return sum_of_four_lanes(sum_of_four(x));
}

// The recurrence. Columns of S are independent: four lanes hold one in registers for the whole
// walk, so the state is read once and written at most once. The threads also
// move the convolution's history on. Grid (groups of 16 columns, walks), 64 threads.
kernel void recur(constant Delta& args [[buffer(0)]],
                  device const float* replay [[buffer(1)]],
                  device const Walk* walks [[buffer(2)]],
                  device const int* lists [[buffer(3)]],
                  device float* states [[buffer(4)]],
                  device float* out [[buffer(5)]],
                  uint3 place [[threadgroup_position_in_grid]],
                  uint index [[thread_index_in_threadgroup]]) {
    device const Walk* walk = walks + place.y;
    device float* state = states + ulong(walk->slot) * STATE_FLOATS;
    uint column = place.x * 16 + index / 4;
    uint head = column / VALUE_DIM;
    uint first_quad = head % KEY_HEADS * (KEY_DIM / 4) + index % 4;
    device float4* stored = (device float4*)(state + column * KEY_DIM) + index % 4;
    float4 s[QUADS];
    UNROLL for (uint i = 0; i < QUADS; i++) s[i] = stored[4 * i];

    for (int depth = 0; depth < walk->length; depth++) {
        ulong row = ulong(walk->first_row + on_path(lists, walk->path, depth));
        device const float* entry = replay + row * REPLAY_FLOATS;
        device const float4* q = (device const float4*)entry + first_quad;
        device const float4* k = q + KEY_CHANNELS / 4;
        float4 recalled = float4(0.0f), answer = float4(0.0f);
        UNROLL for (uint i = 0; i < QUADS; i++) {
            s[i] *= entry[GATES_AT + 2 * head];
            recalled = fma(s[i], k[4 * i], recalled);
        }
        float surprise = entry[2 * KEY_CHANNELS + column] - across_column(recalled);
        float4 correction = float4(entry[GATES_AT + 2 * head + 1] * surprise);
        UNROLL for (uint i = 0; i < QUADS; i++) s[i] = fma(k[4 * i], correction, s[i]);
        if (depth < walk->first_output) continue;
        UNROLL for (uint i = 0; i < QUADS; i++) answer = fma(s[i], q[4 * i], answer);
        float total = across_column(answer);
        if (index % 4 == 0) out[row * COLUMNS + column] = total;
    }
    if (walk->commits == 0) return;

    UNROLL for (uint i = 0; i < QUADS; i++) stored[4 * i] = s[i];
    device float* history = state + HISTORY_AT;
    for (uint c = place.x * 64 + index; c < CHANNELS; c += 4 * COLUMNS) {
        for (int age = 0; age < TAPS - 1; age++) {
            int depth = walk->length - (TAPS - 1) + age;
            ulong row = ulong(walk->first_row + on_path(lists, walk->path, max(depth, 0)));
            history[age * CHANNELS + c] = depth < 0
                ? history[(age + walk->length) * CHANNELS + c]
                : replay[row * REPLAY_FLOATS + CHANNELS + c];
        }
    }
}

// RMS norm of each head, times its gains and SiLU(z). Grid (rows * value heads), 32 threads.
kernel void gate_heads(constant Delta& args [[buffer(0)]],
                       device const float* x [[buffer(1)]],
                       device const float* z [[buffer(2)]],
                       device const float* gains [[buffer(3)]],
                       device float* out [[buffer(4)]],
                       uint3 place [[threadgroup_position_in_grid]],
                       uint lane [[thread_index_in_simdgroup]]) {
    ulong first = ulong(place.x) * VALUE_DIM;
    float squares = 0.0f;
    for (uint c = lane; c < VALUE_DIM; c += LANES) {
        squares = fma(x[first + c], x[first + c], squares);
    }
    float factor = rsqrt(simd_sum(squares) / float(VALUE_DIM) + args.epsilon);
    for (uint c = lane; c < VALUE_DIM; c += LANES) {
        out[first + c] = x[first + c] * factor * gains[c] * silu(z[first + c]);
    }
}
