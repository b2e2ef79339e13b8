// What happens to a head before and after attention. A block takes one head of one row, and a
// thread one channel.

#include "activations.cuh"
#include "cache.cuh"
#include "lookahead.cuh"

struct Rope {
    const float *frequencies;
    const int *axes;
    int pairs;
    int adjacent;
    float magnitude;
};

// How one channel takes part in the rotation. It needs only the tables, so it is found early.
struct Turn {
    int partner;
    float own = 1.0f, other = 0.0f;

    DEVICE Turn(const Rope &rope, const Row &row, int channel) : partner(channel) {
        if (channel >= 2 * rope.pairs) return;
        const bool second = rope.adjacent ? channel % 2 : channel >= rope.pairs;
        const int distance = rope.adjacent ? 1 : rope.pairs;
        const int pair = rope.adjacent ? channel / 2 : channel - second * rope.pairs;
        float sine, cosine;
        sincosf(row.coordinates[rope.axes[pair]] * rope.frequencies[pair], &sine, &cosine);
        partner = second ? channel - distance : channel + distance;
        own = cosine * rope.magnitude;
        other = (second ? sine : -sine) * rope.magnitude;
    }
};

struct Projections {
    const float *q, *k, *v;
    const float *query_norm, *key_norm;
    const float *key_scales;  // [kv head][channel]
    int heads;                // Of queries; 0 when keys are only stored.
    int query_pitch;          // From one query head to the next.
    int value_norm;
    float epsilon;
};

// Blocks in y: the query heads and then, if there are keys to store, the key and the value heads.
KERNEL void __launch_bounds__(HEAD_THREADS)
    prepare_heads(const Row *rows, Projections in, Rope rope, Basis key_basis, Basis value_basis,
                  Window window, u16 *queries, int layer, float position_strength,
                  int position_interval, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    const Row &row = rows[blockIdx.x];
    const int channel = threadIdx.x, stored = int(blockIdx.y) - in.heads;
    const bool real = channel < HEAD_DIM, is_query = stored < 0, is_value = stored >= KV_HEADS;
    const int kv_head = is_query ? blockIdx.y / (in.heads / KV_HEADS) : stored % KV_HEADS;
    const int slot = row.slot, position = row.start + blockIdx.x - row.first_row;
    const float *norm = is_query ? in.query_norm : in.key_norm;
    const float gain = real && norm ? norm[channel] : 0.0f;
    float scale = real && in.key_scales ? in.key_scales[kv_head * HEAD_DIM + channel] : 1.0f;
    if (is_query && position_interval)
        scale /= 1.0f + position_strength * log1pf(row.coordinates[0] / position_interval);
    const Turn turn(rope, row, channel);
    const u64 query = u64(blockIdx.x) * in.heads + blockIdx.y;
    const float *source =
        is_query ? in.q + query * in.query_pitch
                 : (is_value ? in.v : in.k) + (u64(blockIdx.x) * KV_HEADS + kv_head) * HEAD_DIM;
    await_earlier_kernels();

    float value = real ? source[channel] : 0.0f;
    if (is_value) {
        if (in.value_norm) value *= rsqrtf(block_sum(value * value) / HEAD_DIM + in.epsilon);
        value = value_basis.turn(value);
    } else {
        if (norm) value *= rsqrtf(block_sum(value * value) / HEAD_DIM + in.epsilon) * gain;
        __shared__ float head[HEAD_THREADS];
        head[channel] = value;
        __syncthreads();
        if (turn.partner != channel) value = value * turn.own + head[turn.partner] * turn.other;
        value = key_basis.turn(is_query ? value / scale : value * scale);
    }
    if (!real) return;
    if (is_query)
        queries[query * HEAD_DIM + channel] = to_half(value);
    else
        window.store(window.head(slot, layer, is_value, kv_head), position, channel,
                     to_half(value));
}

// Join a head's sink and its splits, in order, rotate back from the values' basis, and apply the gate.
template <int AT_ONCE>
DEVICE void join(const Partials &partials, const Basis &inverse_basis, const float *sinks,
                 const float *gates, const Sink &out) {
    float largest = sinks ? sinks[blockIdx.y] * LOG2_E : NO_SCORE, sum = sinks ? 1.0f : 0.0f;
    await_earlier_kernels();
    const int row = partials.first_row + blockIdx.x;
    const u64 query = u64(row) * gridDim.y + blockIdx.y;
    const u64 first = (u64(blockIdx.x) * gridDim.y + blockIdx.y) * partials.splits;
    const int channel = min(int(threadIdx.x), HEAD_DIM - 1);
    const float gate = gates ? sigmoid(gates[(2 * query + 1) * HEAD_DIM + channel]) : 1.0f;
    float value = 0.0f;
    for (int base = 0; base < partials.splits; base += AT_ONCE) {
        Softmax found[AT_ONCE];
        float values[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            const bool exists = base + i < partials.splits;
            found[i] = exists ? partials.softmax[first + base + i] : Softmax{NO_SCORE, 0.0f};
            values[i] = exists ? partials.values[(first + base + i) * HEAD_DIM + channel] : 0.0f;
        }
        const float before = largest;
        UNROLL for (int i = 0; i < AT_ONCE; ++i) largest = fmaxf(largest, found[i].largest);
        sum *= fast_exp2(before - largest), value *= fast_exp2(before - largest);
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (found[i].sum == 0.0f) continue;
            const float weight = fast_exp2(found[i].largest - largest);
            sum = fmaf(weight, found[i].sum, sum), value = fmaf(weight, values[i], value);
        }
    }
    value = inverse_basis.turn(value / sum) * gate;
    if (threadIdx.x < HEAD_DIM) out.store(row, blockIdx.y * HEAD_DIM + channel, value);
}

// Decoding has many splits, and is quickest with many loads in flight. Prefill has few.
KERNEL void __launch_bounds__(HEAD_THREADS)
    join_splits(Partials partials, Basis inverse_basis, const float *sinks, const float *gates,
                Sink out, int prefill, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    if (prefill)
        join<4>(partials, inverse_basis, sinks, gates, out);
    else
        join<16>(partials, inverse_basis, sinks, gates, out);
}

// Move each walk's drafts to the positions of their depths. Blocks: heads of all layers, walks.
KERNEL void __launch_bounds__(HEAD_THREADS)
    keep_path(const int *lists, const Walk *walks, Window window) {
    begin_kernel();
    const Walk walk = walks[blockIdx.y];
    if (threadIdx.x >= HEAD_DIM) return;
    u16 *head = window.head(walk.slot, 0, 0, blockIdx.x);
    for (int depth = 1; depth < walk.length; ++depth) {
        const int row = on_path(lists, walk.path, depth);
        if (row == depth) continue;
        const u16 value = head[u64((walk.start + row) % window.ring) * HEAD_DIM + threadIdx.x];
        window.store(head, walk.start + depth, threadIdx.x, value);
    }
}
