// Routing for several rows. The choices of one expert are listed in groups, which matmul.cu
// multiplies together. Their order varies from run to run, but a row's result does not depend on
// its neighbours.

#include "routing.cuh"

// One block. Each of the `group_count` groups is an expert, a count and `group_rows` choices.
// Without `groups_shared`, other launches multiply the shared expert.
KERNEL void __launch_bounds__(1024)
    route(Router router, int rows, int group_rows, int group_count, int groups_shared) {
    admit_next_kernel();
    Choice *choices = router.choices;
    int *groups = router.groups;
    __shared__ int counts[EXPERTS + 1], first_groups[EXPERTS + 1], used;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) used = 0, counts[EXPERTS] = groups_shared ? rows : 0;
    __syncthreads();
    await_earlier_kernels();
    for (int row = warp_id(); row < rows; row += blockDim.x / 32)
        choose(router, row, choices + row * CHOICES, counts);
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
