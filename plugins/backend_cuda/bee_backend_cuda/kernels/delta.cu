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
#include "lookahead.cuh"
#include "tables.cuh"

constexpr int KEY_CHANNELS = KEY_HEADS * KEY_DIM, COLUMNS = VALUE_HEADS * VALUE_DIM;
constexpr int CHANNELS = 2 * KEY_CHANNELS + COLUMNS;
constexpr int HISTORY_AT = COLUMNS * KEY_DIM, STATE_FLOATS = HISTORY_AT + (TAPS - 1) * CHANNELS;
constexpr int INPUT_AT = CHANNELS, GATES_AT = 2 * CHANNELS,
              TAPE_FLOATS = GATES_AT + 4 * VALUE_HEADS;
constexpr int FOURS = KEY_DIM / 4 / LANES;  // LANES lanes share two columns of S.
constexpr int THREADS = 128, BLOCK_COLUMNS = 2 * THREADS / LANES, CHUNK = KEY_DIM > 128 ? 4 : 8;
constexpr int HEAD_BLOCKS = (VALUE_DIM + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;

struct States {
    float *data;
    int layers;

    DEVICE float *of(int slot, int layer) const {
        return data + (u64(slot) * layers + layer) * STATE_FLOATS;
    }
};

struct Gates {
    const float *alpha, *beta, *alpha_bias, *decay;
};

// Write the tape. Blocks: rows in x; the heads of q, k and v in y.
KERNEL void convolve(const int *lists, const Row *rows, const float *qkv, const float *weights,
                     Gates gates, States states, float *tape, int layer, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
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
    const float bias = gates.alpha_bias[max(value_head, 0)],
                decay = gates.decay[max(value_head, 0)];
    await_earlier_kernels();

    UNROLL for (int tap = 0; tap < TAPS; ++tap)
        if (sources[tap] >= 0) inputs[tap] = qkv[u64(sources[tap]) * CHANNELS + channel];
    float *line = tape + u64(blockIdx.x) * TAPE_FLOATS;
    if (value_head >= 0 && threadIdx.x == 0) {
        const int at = blockIdx.x * VALUE_HEADS + value_head;
        const float x = gates.alpha[at] + bias, rate = sigmoid(gates.beta[at]);
        const float softplus = fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
        write(line + GATES_AT + 4 * value_head, make_float2(expf(decay * softplus), rate));
    }
    float value = 0.0f;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) value = fmaf(taps[tap], inputs[tap], value);
    value = real ? silu(value) : 0.0f;
    if (value_head < 0)
        value *=
            rsqrtf(block_sum(value * value) + 1e-6f) * (head < KEY_HEADS ? rsqrtf(KEY_DIM) : 1.0f);
    if (real) line[channel] = value, line[INPUT_AT + channel] = inputs[TAPS - 1];
}

// A block's share of one row of the tape.
struct __align__(16) Token {
    float q[KEY_DIM], k[KEY_DIM], v[BLOCK_COLUMNS];
    float decay, rate, unused[2];
};

// Start to copy the rows from `first` on, as many as the chunk and the walk have.
DEVICE void fetch_chunk(Token *chunk, const int *lists, const Walk &walk, const float *tape,
                        int first) {
    constexpr int FOURS_OF_TOKEN = sizeof(Token) / 16;
    const int head = blockIdx.x / HEAD_BLOCKS,
              first_column = blockIdx.x % HEAD_BLOCKS * BLOCK_COLUMNS;
    for (int i = threadIdx.x; i < min(CHUNK, walk.length - first) * FOURS_OF_TOKEN; i += THREADS) {
        const int at = i % FOURS_OF_TOKEN * 4, column = at - 2 * KEY_DIM;
        int source = GATES_AT + 4 * head;
        if (column < 0)
            source = at / KEY_DIM * KEY_CHANNELS + head % KEY_HEADS * KEY_DIM + at % KEY_DIM;
        else if (column < BLOCK_COLUMNS)
            source =
                2 * KEY_CHANNELS + head * VALUE_DIM + min(first_column + column, VALUE_DIM - 4);
        const int row = walk.first_row + on_path(lists, walk.path, first + i / FOURS_OF_TOKEN);
        start_copy16(reinterpret_cast<float4 *>(chunk) + i, tape + u64(row) * TAPE_FLOATS + source);
    }
}

DEVICE float4 multiply_add(float4 a, float4 b, float4 c) {
    return make_float4(fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z),
                       fmaf(a.w, b.w, c.w));
}

DEVICE float4 four_times(float x) { return make_float4(x, x, x, x); }

DEVICE float column_dot(const float4 (&a)[FOURS], const float4 (&b)[FOURS]) {
    float4 sums = four_times(0.0f);
    UNROLL for (int i = 0; i < FOURS; ++i) sums = multiply_add(a[i], b[i], sums);
    float sum = (sums.x + sums.y) + (sums.z + sums.w);
    UNROLL for (int distance = 1; distance < LANES; distance *= 2)
        sum += __shfl_xor_sync(WARP, sum, distance);
    return sum;
}

// Take two columns of S past a token, and return their outputs.
DEVICE float2 advance(float4 (&s)[2][FOURS], const Token &token, int column, int part) {
    float4 q[FOURS], k[FOURS];
    UNROLL for (int i = 0; i < FOURS; ++i) {
        q[i] = read<float4>(token.q + 4 * (LANES * i + part));
        k[i] = read<float4>(token.k + 4 * (LANES * i + part));
    }
    const float decay = token.decay;
    float changes[2];
    UNROLL for (int c = 0; c < 2; ++c)
        changes[c] = token.rate * (token.v[column + c] - decay * column_dot(s[c], k));
    UNROLL for (int c = 0; c < 2; ++c)
        UNROLL for (int i = 0; i < FOURS; ++i) {
            const float4 old = s[c][i], faded = make_float4(decay * old.x, decay * old.y,
                                                            decay * old.z, decay * old.w);
            s[c][i] = multiply_add(k[i], four_times(changes[c]), faded);
        }
    return make_float2(column_dot(s[0], q), column_dot(s[1], q));
}

DEVICE void shift_history(const int *lists, const Walk &walk, const float *tape, float *history) {
    for (int channel = blockIdx.x * blockDim.x + threadIdx.x; channel < CHANNELS;
         channel += gridDim.x * blockDim.x) {
        float kept[TAPS] = {};
        UNROLL for (int tap = 0; tap < TAPS - 1; ++tap) {
            const int depth = walk.length - (TAPS - 1) + tap;
            if (depth >= 0)
                kept[tap] =
                    tape[u64(walk.first_row + on_path(lists, walk.path, depth)) * TAPE_FLOATS +
                         INPUT_AT + channel];
            else if (walk.start > 0)
                kept[tap] = history[(TAPS - 1 + depth) * CHANNELS + channel];
        }
        UNROLL for (int tap = 0; tap < TAPS - 1; ++tap)
            history[tap * CHANNELS + channel] = kept[tap];
    }
}

// Blocks: columns of S in x, walks in y, layers in z, whose tapes lie `tape_rows` rows apart.
KERNEL void __launch_bounds__(THREADS)
    recur(const int *lists, const Walk *walks, const float *tape, States states, float *out,
          int first_layer, int tape_rows) {
    admit_next_kernel();
    const Walk walk = walks[blockIdx.y];
    const int part = threadIdx.x % LANES, own = threadIdx.x / LANES * 2;
    const int in_head = blockIdx.x % HEAD_BLOCKS * BLOCK_COLUMNS + own;
    const int column = blockIdx.x / HEAD_BLOCKS * VALUE_DIM + in_head;
    const bool real = in_head < VALUE_DIM;
    float *state = states.of(walk.slot, first_layer + blockIdx.z);
    float *share = state + column * KEY_DIM + 4 * part;
    tape += u64(blockIdx.z) * tape_rows * TAPE_FLOATS;
    float4 s[2][FOURS];
    UNROLL for (int c = 0; c < 2; ++c)
        UNROLL for (int i = 0; i < FOURS; ++i)
            s[c][i] = real && walk.start > 0 ? read<float4>(share + c * KEY_DIM + 4 * LANES * i)
                                             : four_times(0.0f);
    await_earlier_kernels();

    __shared__ Token chunks[2][CHUNK];
    fetch_chunk(chunks[0], lists, walk, tape, 0);
    if (walk.keep) shift_history(lists, walk, tape, state + HISTORY_AT);
    for (int first = 0, turn = 0; first < walk.length; first += CHUNK, turn ^= 1) {
        sync_copies();
        fetch_chunk(chunks[turn ^ 1], lists, walk, tape, first + CHUNK);
        UNROLL_BY(2) for (int depth = first; depth < min(first + CHUNK, walk.length); ++depth) {
            const u64 row = walk.first_row + on_path(lists, walk.path, depth);
            const float2 result = advance(s, chunks[turn][depth - first], own, part);
            if (depth >= walk.first_output && real && part == 0)
                write(out + row * COLUMNS + column, result);
        }
    }
    if (!walk.keep || !real) return;
    UNROLL for (int c = 0; c < 2; ++c)
        UNROLL for (int i = 0; i < FOURS; ++i) write(share + c * KEY_DIM + 4 * LANES * i, s[c][i]);
}

// RMS norm(x) * weight * SiLU(z). Blocks: rows in x, value heads in y.
KERNEL void gated_norm(const float *x, const float *z, const float *weight, Sink out,
                       float epsilon, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    const bool real = threadIdx.x < VALUE_DIM;
    const float gain = real ? weight[threadIdx.x] : 0.0f;
    await_earlier_kernels();
    const int column = blockIdx.y * VALUE_DIM + threadIdx.x;
    const u64 at = u64(blockIdx.x) * COLUMNS + column;
    const float value = real ? x[at] : 0.0f, gate = real ? silu(z[at]) : 0.0f;
    const float factor = rsqrtf(block_sum(value * value) / VALUE_DIM + epsilon);
    if (real) out.store(blockIdx.x, column, value * factor * gain * gate);
}
