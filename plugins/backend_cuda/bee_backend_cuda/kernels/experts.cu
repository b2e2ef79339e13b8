// Routing: each row's TOP_K of EXPERTS experts, by softmax or by SIGMOID scores.
//
// The choices of one expert are listed in groups, which matmul.cu multiplies together. Their order
// varies from run to run, but a row's result does not depend on its neighbours. A shared expert is
// every row's last choice, with the number EXPERTS.

#include "choices.cuh"
#include "lookahead.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32;

struct Scores {
    const float *logits;
    const float *selection_bias, *scales;
    const float *shared_gate;
};

// One warp picks one row's experts, ties to the lower.
DEVICE void choose(const Scores &scores, int row, Choice *choices, int *counts) {
    const float *logits = scores.logits + u64(row) * EXPERTS;
    const float gate = scores.shared_gate ? scores.shared_gate[row] : 0.0f;
    u32 keys[PER_LANE] = {};
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int expert = 32 * i + lane_id();
        if (expert >= EXPERTS) continue;
        const float bias = SIGMOID && scores.selection_bias ? scores.selection_bias[expert] : 0.0f;
        keys[i] = sort_key(SIGMOID ? sigmoid(logits[expert]) + bias : logits[expert]);
    }
    int chosen = 0;
    for (int rank = 0; rank < TOP_K; ++rank) {
        u32 mine = 0, expert = 0;
        UNROLL for (int i = 0; i < PER_LANE; ++i)
            if (keys[i] > mine) mine = keys[i], expert = 32 * i + lane_id();
        const u32 best = __reduce_max_sync(WARP, mine);
        expert = __reduce_min_sync(WARP, mine == best ? expert : u32(EXPERTS));
        UNROLL for (int i = 0; i < PER_LANE; ++i)
            if (expert == 32 * i + lane_id()) keys[i] = 0;
        if (lane_id() == rank) chosen = expert;
    }
    const float logit = logits[chosen], scale = scores.scales ? scores.scales[chosen] : 1.0f;
    const float score = SIGMOID ? sigmoid(logit) : expf(logit - __shfl_sync(WARP, logit, 0));
    const float total = fmaxf(warp_sum(lane_id() < TOP_K ? score : 0.0f), 1e-30f);
    if (lane_id() < TOP_K)
        choices[lane_id()] = {chosen, atomicAdd(&counts[chosen], 1), score / total * scale};
    if (CHOICES > TOP_K && lane_id() == 0)
        choices[TOP_K] = {EXPERTS, row, scores.shared_gate ? sigmoid(gate) : 1.0f};
}

// One block. Each of the `group_count` groups is an expert, a count and `group_rows` choices.
// Without `groups_shared`, other launches multiply the shared expert.
KERNEL void __launch_bounds__(1024)
    route(Scores scores, Choice *choices, int *groups, int rows, int group_rows, int group_count,
          int groups_shared, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    __shared__ int counts[EXPERTS + 1], first_groups[EXPERTS + 1], used;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) used = 0, counts[EXPERTS] = groups_shared ? rows : 0;
    __syncthreads();
    await_earlier_kernels();
    for (int row = warp_id(); row < rows; row += blockDim.x / 32)
        choose(scores, row, choices + row * CHOICES, counts);
    __syncthreads();

    const int pitch = 2 + group_rows;
    for (int expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x) {
        const int count = counts[expert];
        if (count == 0) continue;
        int group = first_groups[expert] = atomicAdd(&used, (count + group_rows - 1) / group_rows);
        for (int left = count; left > 0; left -= group_rows, ++group)
            groups[group * pitch] = expert, groups[group * pitch + 1] = min(left, group_rows);
    }
    __syncthreads();
    for (int group = used + threadIdx.x; group < group_count; group += blockDim.x)
        groups[group * pitch] = groups[group * pitch + 1] = 0;
    for (int i = threadIdx.x; i < rows * CHOICES; i += blockDim.x) {
        const Choice choice = choices[i];
        if (counts[choice.expert] == 0) continue;
        const int group = first_groups[choice.expert] + choice.place / group_rows;
        groups[group * pitch + 2 + choice.place % group_rows] = i;
    }
}
