// The instructions of sm_90a with which four warps multiply together, while they go on working.
#pragma once

#include "ptx.cuh"

DEVICE void start_copy4(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

// What this thread wrote to shared memory, once a barrier follows.
DEVICE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// 8x8 matrices in shared memory, so many bytes apart. Adding n moves their start by 16n bytes.
DEVICE u64 describe_matrices(const void *first, u32 to_next_columns, u32 to_next_rows) {
    return shared_address(first) / 16 | to_next_columns / 16 << 16 | u64(to_next_rows / 16) << 32;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

#define FOUR_SUMS(r) "+f"(sums[r][0]), "+f"(sums[r][1]), "+f"(sums[r][2]), "+f"(sums[r][3])
#define ALL_SUMS                                                                        \
    FOUR_SUMS(0), FOUR_SUMS(1), FOUR_SUMS(2), FOUR_SUMS(3), FOUR_SUMS(4), FOUR_SUMS(5), \
        FOUR_SUMS(6), FOUR_SUMS(7)

// Start eight `mma`s, each of the same a and the next eight rows of b.
DEVICE void group_mma(float (&sums)[8][4], Pair a0, Pair a1, Pair a2, Pair a3, u64 b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
        "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
        : ALL_SUMS
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b));
}

// Close the run that was last begun, and wait until at most RUNNING runs are under way.
template <int RUNNING>
DEVICE void end_products() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING)
                 : "memory");
}

DEVICE void await_products(float (&sums)[8][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_SUMS::"memory");
}
