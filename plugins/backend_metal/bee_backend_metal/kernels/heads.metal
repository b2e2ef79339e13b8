// The work on single heads, before and after attention. Grid (rows, heads), 32 threads.
//
// A basis is `signs`: the signs before the Walsh-Hadamard transform, then the signs after it.
// Its size is 0 if there is none.

#include "cache.h"

// Before and after, lane l alone touches the channels l, l + 32...
inline void change_basis(threadgroup float* head, uint size, device const float* before,
                         device const float* after, uint lane) {
    if (size == 0) return;
    for (uint c = lane; c < HEAD_DIM; c += LANES) head[c] *= before[c & (size - 1)];
    for (uint span = 1; span < size; span *= 2) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint pair = lane; pair < HEAD_DIM / 2; pair += LANES) butterfly(head, pair, span);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    float factor = rsqrt(float(size));
    for (uint c = lane; c < HEAD_DIM; c += LANES) head[c] *= after[c & (size - 1)] * factor;
}

struct Storing {
    Cache cache;
    uint first_head;    // Of the grid: the queries' first, if the layer is already stored.
    uint heads;         // Of queries. 0 when keys and values are only stored.
    uint query_pitch;   // Twice the head's size, where a gate follows each query.
    uint norms_queries;
    uint norms_keys;
    uint norms_values;
    float epsilon;
    uint pairs;  // That RoPE rotates.
    uint adjacent;
    uint has_scales;
    uint scales_queries;
    uint key_basis;
    uint value_basis;
};

// Norm, RoPE, key scales and basis. The grid's heads are the keys', the values', then the queries'.
// `rotations` is each row's cosine and sine for each pair, and `query_scales` a factor for it.
kernel void store_heads(constant Storing& args [[buffer(0)]],
                        device const float* q [[buffer(1)]],
                        device const float* k [[buffer(2)]],
                        device const float* v [[buffer(3)]],
                        device const float* query_gains [[buffer(4)]],
                        device const float* key_gains [[buffer(5)]],
                        device const float2* rotations [[buffer(6)]],
                        device const float* key_scales [[buffer(7)]],
                        device const float* query_scales [[buffer(8)]],
                        device const float* key_signs [[buffer(9)]],
                        device const float* value_signs [[buffer(10)]],
                        device const Segment* segments [[buffer(11)]],
                        device const Row* rows [[buffer(12)]],
                        device half* window [[buffer(13)]],
                        device half* queries [[buffer(14)]],
                        uint3 place [[threadgroup_position_in_grid]],
                        uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float head[HEAD_DIM];
    ulong row = place.x;
    uint kv_heads = args.cache.kv_heads, in_grid = args.first_head + place.y;
    bool is_query = in_grid >= 2 * kv_heads;
    bool is_value = !is_query && in_grid >= kv_heads;
    uint number = is_query ? in_grid - 2 * kv_heads : in_grid % kv_heads;
    uint kv_head = is_query ? number / (args.heads / kv_heads) : number;

    device const float* source = is_query
        ? q + (row * args.heads + number) * args.query_pitch
        : (is_value ? v : k) + (row * kv_heads + number) * HEAD_DIM;
    if ((is_query ? args.norms_queries : is_value ? args.norms_values : args.norms_keys) != 0) {
        device const float* gains = is_query ? query_gains : key_gains;
        float squares = 0.0f;
        for (uint c = lane; c < HEAD_DIM; c += LANES) squares = fma(source[c], source[c], squares);
        float factor = rsqrt(simd_sum(squares) / float(HEAD_DIM) + args.epsilon);
        for (uint c = lane; c < HEAD_DIM; c += LANES) {
            head[c] = source[c] * factor * (is_value ? 1.0f : gains[c]);
        }
    } else {
        for (uint c = lane; c < HEAD_DIM; c += LANES) head[c] = source[c];
    }

    if (!is_value) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint pair = lane; pair < args.pairs; pair += LANES) {
            uint first = args.adjacent != 0 ? 2 * pair : pair;
            uint second = first + (args.adjacent != 0 ? 1 : args.pairs);
            float2 rotation = rotations[row * args.pairs + pair];
            float a = head[first], b = head[second];
            head[first] = a * rotation.x - b * rotation.y;
            head[second] = a * rotation.y + b * rotation.x;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint c = lane; args.has_scales != 0 && c < HEAD_DIM; c += LANES) {
            float scale = key_scales[kv_head * HEAD_DIM + c];
            head[c] = is_query ? head[c] / scale : head[c] * scale;
        }
    }
    uint size = is_value ? args.value_basis : args.key_basis;
    device const float* signs = is_value ? value_signs : key_signs;
    change_basis(head, size, signs, signs + size, lane);

    device const Segment* segment = segments + rows[row].segment;
    int token = segment->start + int(row) - segment->first_row;
    device half* target = is_query
        ? queries + (row * args.heads + number) * HEAD_DIM
        : window + window_head(args.cache, segment->slot, is_value ? 1 : 0, number) +
              window_token(args.cache, token);
    float scale = is_query && args.scales_queries != 0 ? query_scales[row] : 1.0f;
    for (uint c = lane; c < HEAD_DIM; c += LANES) target[c] = finite_half(head[c] * scale);
}

struct Merging {
    Splitting splitting;
    uint has_sinks;
    uint gated;
    uint value_basis;
};

// Join a query's splits in order, rotate the result back from the values' basis, and gate it.
// `totals` holds each split's highest score and its sum of weights.
kernel void merge_splits(constant Merging& args [[buffer(0)]],
                         device const float* sums [[buffer(1)]],
                         device const float2* totals [[buffer(2)]],
                         device const float* q [[buffer(3)]],
                         device const float* sink_logits [[buffer(4)]],
                         device const float* value_signs [[buffer(5)]],
                         device const Segment* segments [[buffer(6)]],
                         device const Row* rows [[buffer(7)]],
                         device float* out [[buffer(8)]],
                         uint3 place [[threadgroup_position_in_grid]],
                         uint lane [[thread_index_in_simdgroup]]) {
    threadgroup float head[HEAD_DIM];
    constant Splitting& cut = args.splitting;
    uint number = uint(rows[place.x].segment);
    int start = segments[number].start;
    int depth = cut.causal != 0 ? rows[place.x].depth : segments[number].count - 1;
    uint query = place.x * cut.group + place.y % cut.group;
    ulong first = sums_index(place.y / cut.group, cut.capacity, number, query);
    ulong pitch = ulong(cut.cache.kv_heads) * cut.capacity;

    uint splits = 0;
    float sink = args.has_sinks != 0 ? sink_logits[place.y] : LOWEST, highest = sink;
    while (splits < cut.splits && split_start(cut, start, splits) <= start + depth) {
        highest = max(highest, totals[first + splits * pitch].x);
        splits++;
    }
    float total = args.has_sinks != 0 ? exp(max(sink - highest, -100.0f)) : 0.0f;
    for (uint c = lane; c < HEAD_DIM; c += LANES) head[c] = 0.0f;
    for (uint split = 0; split < splits; split++) {
        ulong at = first + split * pitch;
        float factor = exp(max(totals[at].x - highest, -100.0f));
        total = fma(factor, totals[at].y, total);
        for (uint c = lane; c < HEAD_DIM; c += LANES) {
            head[c] = fma(factor, sums[at * HEAD_DIM + c], head[c]);
        }
    }
    change_basis(head, args.value_basis, value_signs + args.value_basis, value_signs, lane);

    ulong at = (ulong(place.x) * cut.cache.kv_heads * cut.group + place.y) * HEAD_DIM;
    for (uint c = lane; c < HEAD_DIM; c += LANES) {
        float gate = args.gated != 0 ? logistic(q[2 * at + HEAD_DIM + c]) : 1.0f;
        out[at + c] = head[c] / total * gate;
    }
}
