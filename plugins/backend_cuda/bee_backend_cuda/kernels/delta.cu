// The gated delta rule, for KEY_HEADS x KEY_DIM keys, VALUE_HEADS x VALUE_DIM values and a
// convolution of TAPS taps.
//
// State   float32 [slot][layer]: S as [value head][value channel][key channel], then the last
//         TAPS - 1 inputs. A sequence that starts at 0 reads neither.
// Tape    What the recurrence needs of each row: q, k and v, the convolution's input, and each
//         head's decay and rate. Decoding keeps every layer's, so a commit can replay a path.
// Trees   A walk runs the recurrence down one path, from the committed state. A row has the same
//         arithmetic in any walk, and so in a replay.

#include "activations.cuh"
#include "tables.cuh"

constexpr int KEY_CHANNELS = KEY_HEADS * KEY_DIM, COLUMNS = VALUE_HEADS * VALUE_DIM;
constexpr int CHANNELS = 2 * KEY_CHANNELS + COLUMNS;
constexpr int HISTORY_AT = COLUMNS * KEY_DIM, STATE_FLOATS = (HISTORY_AT + (TAPS - 1) * CHANNELS + 3) / 4 * 4;
constexpr int INPUT_AT = CHANNELS, GATES_AT = 2 * CHANNELS, TAPE_FLOATS = (GATES_AT + 2 * VALUE_HEADS + 3) / 4 * 4;
constexpr int FOURS = KEY_DIM / 4 / LANES;  // LANES lanes share one column of S.
constexpr int AHEAD = 6;

struct States {
    float *data;
    int layers;

    DEVICE float *of(int slot, int layer) const { return data + (u64(slot) * layers + layer) * STATE_FLOATS; }
};

struct Gates {
    const float *alpha, *beta, *alpha_bias, *decay;
};

// Write the tape. Blocks: rows in x; the heads of q, k and v in y.
KERNEL void convolve(const int *lists, const Row *rows, const float *qkv, const float *weights,
                     Gates gates, States states, float *tape, int layer) {
    admit_next_kernel();
    const Row row = rows[blockIdx.x];
    const int head = blockIdx.y, value_head = head - 2 * KEY_HEADS;
    const bool real = threadIdx.x < (value_head < 0 ? KEY_DIM : VALUE_DIM);
    const int first = value_head < 0 ? head * KEY_DIM : 2 * KEY_CHANNELS + value_head * VALUE_DIM;
    const int channel = first + (real ? threadIdx.x : 0);
    const float *history = states.of(row.slot, layer) + HISTORY_AT + channel;
    float taps[TAPS], inputs[TAPS];
    int sources[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {
        const int depth = row.depth - (TAPS - 1) + tap;
        taps[tap] = weights[channel * TAPS + tap];
        sources[tap] = depth < 0 ? -1 : row.first_row + on_path(lists, row.path, depth);
        inputs[tap] = depth < 0 && row.start > 0 ? history[(TAPS - 1 + depth) * CHANNELS] : 0.0f;
    }
    const float bias = gates.alpha_bias[max(value_head, 0)], decay = gates.decay[max(value_head, 0)];
    await_earlier_kernels();

    UNROLL for (int tap = 0; tap < TAPS; ++tap)
        if (sources[tap] >= 0) inputs[tap] = qkv[u64(sources[tap]) * CHANNELS + channel];
    float *line = tape + u64(blockIdx.x) * TAPE_FLOATS;
    if (value_head >= 0 && threadIdx.x == 0) {
        const int at = blockIdx.x * VALUE_HEADS + value_head;
        const float x = gates.alpha[at] + bias, rate = sigmoid(gates.beta[at]);
        const float softplus = fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
        write(line + GATES_AT + 2 * value_head, make_float2(expf(decay * softplus), rate));
    }
    float value = 0.0f;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) value = fmaf(taps[tap], inputs[tap], value);
    value = real ? silu(value) : 0.0f;
    if (value_head < 0)
        value *= rsqrtf(block_sum(value * value) + 1e-6f) * (head < KEY_HEADS ? rsqrtf(KEY_DIM) : 1.0f);
    if (real) line[channel] = value, line[INPUT_AT + channel] = inputs[TAPS - 1];
}

// A lane's share of one row of the tape.
struct Token {
    float4 q[FOURS], k[FOURS];
    float2 gates;
    float v;
    int row;

    DEVICE Token(const float *tape, int row, int column, int part) : row(row) {
        const float *line = tape + u64(row) * TAPE_FLOATS;
        const float *head = line + column / VALUE_DIM % KEY_HEADS * KEY_DIM + 4 * part;
        UNROLL for (int i = 0; i < FOURS; ++i) {
            q[i] = read<float4>(head + 4 * LANES * i);
            k[i] = read<float4>(head + KEY_CHANNELS + 4 * LANES * i);
        }
        gates = read<float2>(line + GATES_AT + column / VALUE_DIM * 2);
        v = line[2 * KEY_CHANNELS + column];
    }

    // Between them, a warp's lanes name every part of a row that they read.
    static DEVICE int part_to_announce(int column) {
        const int lane = lane_id(), head = column / VALUE_DIM;
        if (lane == 0) return GATES_AT + 2 * head;
        if (lane == 1) return 2 * KEY_CHANNELS + column;
        return lane % 2 * KEY_CHANNELS + head % KEY_HEADS * KEY_DIM + (lane / 2 - 1) * 16 % KEY_DIM;
    }
};

DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
    return make_float4(fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w));
}

DEVICE float4 four_times(float x) { return make_float4(x, x, x, x); }

DEVICE float column_dot(const float4 (&a)[FOURS], const float4 (&b)[FOURS]) {
    float4 sums = four_times(0.0f);
    UNROLL for (int i = 0; i < FOURS; ++i) sums = multiply_add(a[i], b[i], sums);
    float sum = (sums.x + sums.y) + (sums.z + sums.w);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(WARP, sum, distance);
    return sum;
}

DEVICE void shift_history(const int *lists, const Walk &walk, const float *tape, float *history) {
    for (int channel = blockIdx.x * blockDim.x + threadIdx.x; channel < CHANNELS; channel += gridDim.x * blockDim.x) {
        float kept[TAPS] = {};
        UNROLL for (int tap = 0; tap < TAPS - 1; ++tap) {
            const int depth = walk.length - (TAPS - 1) + tap;
            if (depth >= 0)
                kept[tap] = tape[u64(walk.first_row + on_path(lists, walk.path, depth)) * TAPE_FLOATS + INPUT_AT + channel];
            else if (walk.start > 0)
                kept[tap] = history[(TAPS - 1 + depth) * CHANNELS + channel];
        }
        UNROLL for (int tap = 0; tap < TAPS - 1; ++tap) history[tap * CHANNELS + channel] = kept[tap];
    }
}

// Blocks: columns of S in x, walks in y, layers in z, whose tapes lie `tape_rows` rows apart.
KERNEL void __launch_bounds__(128)
    recur(const int *lists, const Walk *walks, const float *tape, States states, float *out,
          int first_layer, int tape_rows) {
    admit_next_kernel();
    const Walk walk = walks[blockIdx.y];
    const int thread = blockIdx.x * blockDim.x + threadIdx.x, part = thread % LANES;
    const bool real = thread / LANES < COLUMNS;
    const int column = real ? thread / LANES : 0;
    float *state = states.of(walk.slot, first_layer + blockIdx.z);
    float *share = state + column * KEY_DIM + 4 * part;
    tape += u64(blockIdx.z) * tape_rows * TAPE_FLOATS;
    float4 s[FOURS];
    UNROLL for (int i = 0; i < FOURS; ++i)
        s[i] = real && walk.start > 0 ? read<float4>(share + 4 * LANES * i) : four_times(0.0f);
    const auto token_at = [&](int depth) {
        return Token(tape, walk.first_row + on_path(lists, walk.path, min(depth, walk.length - 1)), column, part);
    };
    const int announced = Token::part_to_announce(column);
    await_earlier_kernels();

    Token next = token_at(0);
    if (walk.keep) shift_history(lists, walk, tape, state + HISTORY_AT);
    _Pragma("unroll 2") for (int depth = 0; depth < walk.length; ++depth) {
        const Token token = next;
        next = token_at(depth + 1);
        if (walk.path == CHAIN && depth + AHEAD < walk.length)  // Prefill's tape is too long to stay in the L2 cache.
            prefetch_line(tape + u64(next.row + AHEAD - 1) * TAPE_FLOATS + announced);
        const float decay = token.gates.x, rate = token.gates.y;
        const float change = rate * (token.v - decay * column_dot(s, token.k));
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const float4 faded = make_float4(decay * s[i].x, decay * s[i].y, decay * s[i].z, decay * s[i].w);
            s[i] = multiply_add(token.k[i], four_times(change), faded);
        }
        const float result = column_dot(s, token.q);
        if (depth >= walk.first_output && real && part == 0) out[u64(token.row) * COLUMNS + column] = result;
    }
    if (walk.keep && real) UNROLL for (int i = 0; i < FOURS; ++i) write(share + 4 * LANES * i, s[i]);
}

// RMS norm(x) * weight * SiLU(z). Blocks: rows in x, value heads in y.
KERNEL void gated_norm(const float *x, const float *z, const float *weight, Sink out, float epsilon) {
    admit_next_kernel();
    const bool real = threadIdx.x < VALUE_DIM;
    const float gain = real ? weight[threadIdx.x] : 0.0f;
    await_earlier_kernels();
    const int column = blockIdx.y * VALUE_DIM + threadIdx.x;
    const u64 at = u64(blockIdx.x) * COLUMNS + column;
    const float value = real ? x[at] : 0.0f, gate = real ? silu(z[at]) : 0.0f;
    const float factor = rsqrtf(block_sum(value * value) / VALUE_DIM + epsilon);
    if (real) out.store(blockIdx.x, column, value * factor * gain * gate);
}
