// Routing among EXPERTS experts, and the sum of what the chosen ones return.
//
// A choice is one of a row's TOP_K experts, numbered row * TOP_K + rank. Choices of one expert are
// listed in groups, which matmul.cu multiplies together. Their order varies from run to run, but
// a row's result does not depend on its neighbours.

#include "activations.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32;

struct Choice {
    int expert;
    int place;  // Among the choices of that expert.
    float weight;
};

// One warp picks one row's experts, ties to the lower.
DEVICE void choose(const float *logits, Choice *choices, int *counts) {
    u32 keys[PER_LANE];
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int expert = 32 * i + lane_id();
        keys[i] = expert < EXPERTS ? sort_key(logits[expert]) : 0;
    }
    float logit = -infinity();
    int chosen = 0;
    for (int rank = 0; rank < TOP_K; ++rank) {
        u32 mine = 0, expert = 0;
        UNROLL for (int i = 0; i < PER_LANE; ++i)
            if (keys[i] > mine) mine = keys[i], expert = 32 * i + lane_id();
        const u32 best = __reduce_max_sync(WARP, mine);
        expert = __reduce_min_sync(WARP, mine == best ? expert : u32(EXPERTS));
        UNROLL for (int i = 0; i < PER_LANE; ++i)
            if (expert == 32 * i + lane_id()) keys[i] = 0;
        if (lane_id() == rank) logit = from_sort_key(best), chosen = expert;
    }
    const float share = expf(logit - __shfl_sync(WARP, logit, 0)), total = warp_sum(share);
    if (lane_id() < TOP_K)
        choices[lane_id()] = {chosen, atomicAdd(&counts[chosen], 1), share / total};
}

// One block. Each of the `group_count` groups is an expert, a count and `group_rows` choices.
KERNEL void __launch_bounds__(1024) route(const float *logits, Choice *choices, int *groups,
                                          int rows, int group_rows, int group_count) {
    __shared__ int counts[EXPERTS], first_groups[EXPERTS], used;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) used = 0;
    begin_kernel();
    __syncthreads();
    for (int row = warp_id(); row < rows; row += blockDim.x / 32)
        choose(logits + u64(row) * EXPERTS, choices + row * TOP_K, counts);
    __syncthreads();

    const int pitch = 2 + group_rows;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        const int count = counts[expert];
        if (count == 0) continue;
        int group = first_groups[expert] = atomicAdd(&used, (count + group_rows - 1) / group_rows);
        for (int left = count; left > 0; left -= group_rows, ++group)
            groups[group * pitch] = expert, groups[group * pitch + 1] = min(left, group_rows);
    }
    __syncthreads();
    for (int group = used + threadIdx.x; group < group_count; group += blockDim.x)
        groups[group * pitch] = groups[group * pitch + 1] = 0;
    for (int i = threadIdx.x; i < rows * TOP_K; i += blockDim.x) {
        const Choice choice = choices[i];
        const int group = first_groups[choice.expert] + choice.place / group_rows;
        groups[group * pitch + 2 + choice.place % group_rows] = i;
    }
}

// The experts in order of rank, then the shared one, then the residual.
KERNEL void mix_experts(const float *outputs, const Choice *choices, const float *shared,
                        const float *shared_gate, const float *residual, Sink out, int width) {
    begin_kernel();
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    const u64 index = u64(row) * width + column;
    float sum = 0.0f;
    UNROLL for (int choice = row * TOP_K; choice < (row + 1) * TOP_K; ++choice)
        sum = fmaf(choices[choice].weight, outputs[u64(choice) * width + column], sum);
    if (shared) sum = fmaf(shared_gate ? sigmoid(shared_gate[row]) : 1.0f, shared[index], sum);
    out.store(row, column, residual ? sum + residual[index] : sum);
}
