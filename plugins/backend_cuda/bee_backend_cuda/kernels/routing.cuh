// A row's TOP_K of EXPERTS experts, by softmax or by SIGMOID scores. A shared expert is every
// row's last choice, with the number EXPERTS.
#pragma once

#include "choices.cuh"
#include "common.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32;

// One warp picks one row's experts, ties to the lower. `counts`, if given, numbers their choices.
DEVICE void choose(const Router &router, int row, Choice *choices, int *counts) {
    const float *logits = router.logits + u64(row) * EXPERTS;
    const float gate = router.shared_gate ? router.shared_gate[row] : 0.0f;
    u32 keys[PER_LANE] = {};
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
        const int expert = 32 * i + lane_id();
        if (expert >= EXPERTS) continue;
        const float bias = SIGMOID && router.selection_bias ? router.selection_bias[expert] : 0.0f;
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
    const float logit = logits[chosen], scale = router.scales ? router.scales[chosen] : 1.0f;
    const float score = SIGMOID ? sigmoid(logit) : expf(logit - __shfl_sync(WARP, logit, 0));
    const float total = fmaxf(warp_sum(lane_id() < TOP_K ? score : 0.0f), 1e-30f);
    if (lane_id() < TOP_K) {
        const bool absent = router.slots && router.slots[chosen] < 0;
        const int place = absent ? -1 : counts ? atomicAdd(&counts[chosen], 1) : 0;
        choices[lane_id()] = {chosen, place, score / total * scale};
    }
    if (CHOICES > TOP_K && lane_id() == 0)
        choices[TOP_K] = {EXPERTS, row, router.shared_gate ? sigmoid(gate) : 1.0f};
}

// Choice blockIdx.x, in a batch of one row: each choice is then a group of its own.
// The first block writes the choices and the groups, `pitch` ints apart, for the later kernels.
DEVICE Choice route_lone_row(const Router &router, int pitch) {
    __shared__ Choice choices[CHOICES];
    if (warp_id() == 0) {
        choose(router, 0, choices, nullptr);
        __syncwarp();
        if (blockIdx.x + blockIdx.y == 0) {
            for (int i = lane_id(); i < CHOICES; i += 32) {
                int *group = router.groups + i * pitch;
                router.choices[i] = choices[i];
                group[0] = choices[i].expert, group[1] = choices[i].place >= 0, group[2] = i;
            }
            __threadfence();
        }
    }
    __syncthreads();
    return choices[blockIdx.x];
}
