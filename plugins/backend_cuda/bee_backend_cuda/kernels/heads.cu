// What happens to a head before and after attention. Blocks take rows in x, and heads in y.
//
// Teams   TEAM threads take one head of one row, and thread t its channels t, t + TEAM and so on.
//         Replies are soonest done by a thread for each channel. PROMPTS have many rows, and go
//         fastest with a warp for each head, and four heads to a block.

#include "activations.cuh"
#include "cache.cuh"
#include "lookahead.cuh"

constexpr int TEAM = PROMPTS ? 32 : (HEAD_DIM + 31) / 32 * 32, TEAMS = PROMPTS ? 4 : 1;
constexpr int PER_THREAD = (HEAD_DIM + TEAM - 1) / TEAM;

DEVICE int head_number() { return blockIdx.y * TEAMS + threadIdx.x / TEAM; }
DEVICE void sync_team() { TEAM == 32 ? __syncwarp() : __syncthreads(); }

// A thread's channels of a head. Those past its end are zero.
struct Head {
    float values[PER_THREAD] = {};

    static DEVICE int channel(int i) { return TEAM * i + threadIdx.x % TEAM; }
    static DEVICE bool has(int i) { return HEAD_DIM % TEAM == 0 || channel(i) < HEAD_DIM; }

    Head() = default;
    DEVICE Head(const float *channels, float absent = 0.0f) {
        UNROLL for (int i = 0; i < PER_THREAD; ++i)
            values[i] = channels && has(i) ? channels[channel(i)] : absent;
    }

    DEVICE float &operator[](int i) { return values[i]; }

    DEVICE void normalise(float epsilon) {
        float squares = 0.0f;
        UNROLL for (const float value : values) squares = fmaf(value, value, squares);
        squares = TEAM == 32 ? warp_sum(squares) : block_sum(squares);
        const float factor = rsqrtf(squares / HEAD_DIM + epsilon);
        UNROLL for (float &value : values) value *= factor;
    }

    // All the head's channels, for any of its team to read.
    DEVICE const float *shared() const {
        __shared__ float heads[TEAMS][TEAM * PER_THREAD];
        sync_team();
        UNROLL for (int i = 0; i < PER_THREAD; ++i)
            heads[threadIdx.x / TEAM][channel(i)] = values[i];
        sync_team();
        return heads[threadIdx.x / TEAM];
    }
};

// A signed Hadamard basis on each run of `size` channels; none if `size` is 0.
struct Basis {
    const float *first_signs, *last_signs;
    int size;
};

struct Bases {
    Basis sides[2];
};

// A change to that basis. It needs only constants, so it is made before the kernel waits.
struct Rotation {
    Head first, last;
    int size;

    DEVICE Rotation(const Basis &basis) : size(basis.size) {
        if (size == 0) return;
        UNROLL for (int i = 0; i < PER_THREAD; ++i) {
            first[i] = basis.first_signs[Head::channel(i) & (size - 1)];
            last[i] = basis.last_signs[Head::channel(i) & (size - 1)] * rsqrtf(size);
        }
    }

    DEVICE void apply(Head &head) {
        if (size == 0) return;
        UNROLL for (int i = 0; i < PER_THREAD; ++i) head[i] *= first[i];
        for (int distance = 1; distance < min(size, 32); distance *= 2)
            UNROLL for (float &value : head.values) {
                const float other = __shfl_xor_sync(WARP, value, distance);
                value = lane_id() & distance ? other - value : other + value;
            }
        for (int distance = 32; !PROMPTS && distance < size; distance *= 2) {
            const float other = head.shared()[threadIdx.x ^ distance];
            head[0] = threadIdx.x & distance ? other - head[0] : other + head[0];
        }
        UNROLL for (int distance = 1; distance < PER_THREAD; distance *= 2)
            UNROLL for (int i = 0; i + distance < PER_THREAD; ++i)
                if (32 * distance < size && !(i & distance)) {
                    const float a = head[i], b = head[i + distance];
                    head[i] = a + b, head[i + distance] = a - b;
                }
        UNROLL for (int i = 0; i < PER_THREAD; ++i) head[i] *= last[i];
    }
};

struct Rope {
    const float *frequencies;
    const int *axes;
    int pairs;
    int adjacent;
    float magnitude;

    // Each pair's cosine and sine, which a block's heads share.
    static DEVICE float2 *turns() {
        __shared__ float2 turns[HEAD_DIM / 2];
        return turns;
    }

    DEVICE void find_turns(const Row &row) const {
        for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
            float sine, cosine;
            sincosf(row.coordinates[axes[pair]] * frequencies[pair], &sine, &cosine);
            turns()[pair] = make_float2(cosine * magnitude, sine * magnitude);
        }
        __syncthreads();
    }

    DEVICE void apply(Head &head) const {
        const float *own = head.shared();
        UNROLL for (int i = 0; i < PER_THREAD; ++i) {
            const int channel = Head::channel(i), distance = adjacent ? 1 : pairs;
            if (channel >= 2 * pairs) continue;
            const bool second = adjacent ? channel % 2 : channel >= pairs;
            const float2 turn = turns()[adjacent ? channel / 2 : channel - second * pairs];
            const float partner = second ? own[channel - distance] : -own[channel + distance];
            head[i] = head[i] * turn.x + partner * turn.y;
        }
    }
};

struct Projections {
    const float *q, *k, *v;  // Without `k`, nothing is stored.
    const float *query_norm, *key_norm;
    const float *key_scales;  // [kv head][channel]
    int heads;                // Of queries; 0 when keys are only stored.
    int query_pitch;          // From one query head to the next.
    int value_norm;
    float epsilon;
    float position_strength;  // These two are a PositionScale, unless the interval is 0.
    int position_interval;
};

// The heads of a row are the queries, the keys and then the values.
KERNEL void __launch_bounds__(TEAM * TEAMS)
    prepare_heads(const Row *rows, Projections in, Rope rope, const __grid_constant__ Bases bases,
                  Window window, u16 *queries, int layer, int first_row, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    const int index = first_row + blockIdx.x;
    const Row &row = rows[index];
    rope.find_turns(row);
    const int number = head_number(), stored = number - in.heads;
    if (stored >= (in.k ? 2 * KV_HEADS : 0)) return await_earlier_kernels();
    const bool is_query = stored < 0, is_value = stored >= KV_HEADS;
    const int kv_head = is_query ? number / (in.heads / KV_HEADS) : stored % KV_HEADS;
    const int slot = row.slot, position = row.start + index - row.first_row;
    const float *norm = is_query ? in.query_norm : is_value ? nullptr : in.key_norm;
    Head gains(norm, 1.0f),
        scales(in.key_scales ? in.key_scales + kv_head * HEAD_DIM : nullptr, 1.0f);
    float factor = 1.0f;
    if (in.position_interval)
        factor += in.position_strength * log1pf(row.coordinates[0] / in.position_interval);
    if (is_query) UNROLL for (float &scale : scales.values) scale = factor / scale;
    Rotation rotation(bases.sides[is_value]);
    const u64 query = u64(index) * in.heads + number;
    const float *source =
        is_query ? in.q + query * in.query_pitch
                 : (is_value ? in.v : in.k) + (u64(index) * KV_HEADS + kv_head) * HEAD_DIM;
    u16 *target =
        is_query ? queries + query * HEAD_DIM : window.head(slot, layer, is_value, kv_head);
    await_earlier_kernels();

    Head head(source);
    if (is_value ? in.value_norm : norm != nullptr) head.normalise(in.epsilon);
    if (!is_value) {
        UNROLL for (int i = 0; i < PER_THREAD; ++i) head[i] *= gains[i];
        rope.apply(head);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) head[i] *= scales[i];
    }
    rotation.apply(head);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        if (!Head::has(i)) continue;
        if (is_query)
            target[Head::channel(i)] = to_half(head[i]);
        else
            window.store(target, position, Head::channel(i), to_half(head[i]));
    }
}

struct Joining {
    Partials partials;
    Basis inverse_basis;
    const float *sinks, *gates;
    Sink out;
    int heads;
};

// A running softmax over splits, for COUNT channels.
template <int COUNT>
struct Joined {
    Softmax softmax;
    float values[COUNT];

    // Add AT_ONCE more. `load(n, softmax, values)` reads one, so that all their loads fly together.
    template <int AT_ONCE, class Load>
    DEVICE void add(Load load) {
        Softmax found[AT_ONCE];
        float more[AT_ONCE][COUNT];
        UNROLL for (int n = 0; n < AT_ONCE; ++n) load(n, found[n] = {NO_SCORE, 0.0f}, more[n]);
        const float before = softmax.largest;
        UNROLL for (int n = 0; n < AT_ONCE; ++n)
            softmax.largest = fmaxf(softmax.largest, found[n].largest);
        const float fade = fast_exp2(before - softmax.largest);
        softmax.sum *= fade;
        UNROLL for (float &value : values) value *= fade;
        UNROLL for (int n = 0; n < AT_ONCE; ++n) {
            if (found[n].sum == 0.0f) continue;
            const float weight = fast_exp2(found[n].largest - softmax.largest);
            softmax.sum = fmaf(weight, found[n].sum, softmax.sum);
            UNROLL for (int i = 0; i < COUNT; ++i) values[i] = fmaf(weight, more[n][i], values[i]);
        }
    }
};

// A prompt has few splits.
DEVICE void join_in_order(const Partials &partials, u64 first, Joined<PER_THREAD> &joined) {
    for (int base = 0; base < partials.splits; base += 2)
        joined.add<2>([&](int n, Softmax &softmax, float *values) {
            if (base + n >= partials.splits) return;
            softmax = partials.softmax[first + base + n];
            Head head(partials.values + (first + base + n) * HEAD_DIM);
            UNROLL for (int i = 0; i < PER_THREAD; ++i) values[i] = head[i];
        });
}

// A reply has many. Each quarter of the team joins every fourth, at four channels to a thread.
// A split that is absent changes no bit, so neither does the size of the first round.
DEVICE void join_in_quarters(const Partials &partials, u64 first, Joined<PER_THREAD> &joined) {
    constexpr int ROUND = 9;
    __shared__ Softmax softmaxes[4];
    __shared__ __align__(16) float quarters[4][TEAM];
    const int quarter = threadIdx.x / (TEAM / 4), channel = threadIdx.x % (TEAM / 4) * 4;
    Joined<4> own = {{NO_SCORE, 0.0f}};
    for (int base = quarter; base < partials.splits; base += 4 * ROUND) {
        const auto load = [&](int n, Softmax &softmax, float *values) {
            if (base + 4 * n >= partials.splits || channel >= HEAD_DIM) return;
            const u64 split = first + base + 4 * n;
            softmax = partials.softmax[split];
            const float4 four = read<float4>(partials.values + split * HEAD_DIM + channel);
            values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
        };
        partials.splits <= 4 ? own.add<1>(load) : own.add<ROUND>(load);
    }
    if (channel == 0) softmaxes[quarter] = own.softmax;
    write(&quarters[quarter][channel],
          make_float4(own.values[0], own.values[1], own.values[2], own.values[3]));
    __syncthreads();
    joined.add<4>([&](int n, Softmax &softmax, float *values) {
        softmax = softmaxes[n], values[0] = quarters[n][threadIdx.x];
    });
}

// Join a head's sink and its splits, rotate back from the values' basis, and gate.
KERNEL void __launch_bounds__(TEAM * TEAMS) join_splits(Joining job, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    const Partials &partials = job.partials;
    const int number = head_number(), row = partials.first_row + blockIdx.x;
    if (number >= job.heads) return await_earlier_kernels();
    Joined<PER_THREAD> joined = {{NO_SCORE, 0.0f}};
    if (job.sinks) joined.softmax = {job.sinks[number] * LOG2_E, 1.0f};
    Rotation rotation(job.inverse_basis);
    await_earlier_kernels();

    const u64 first = (u64(blockIdx.x) * job.heads + number) * partials.splits;
    const u64 gate_at = (2 * (u64(row) * job.heads + number) + 1) * HEAD_DIM;
    Head head, gates(job.gates ? job.gates + gate_at : nullptr);
    PROMPTS ? join_in_order(partials, first, joined) : join_in_quarters(partials, first, joined);
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        head[i] = joined.values[i] * (1.0f / joined.softmax.sum);
    rotation.apply(head);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const float value = job.gates ? head[i] * sigmoid(gates[i]) : head[i];
        if (Head::has(i)) job.out.store(row, number * HEAD_DIM + Head::channel(i), value);
    }
}

// Move each walk's drafts to the positions of their depths. Blocks: heads of all layers, walks.
KERNEL void __launch_bounds__(TEAM * PER_THREAD)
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
