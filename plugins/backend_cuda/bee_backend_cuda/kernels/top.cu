// The k largest values of each slice of a row, largest first, ties to the lower id.
//
// A block takes SLICE values. It finds a threshold that k of them reach, bit by bit, and sorts
// those by counting, so the time hardly depends on k. The host runs the kernel again on the winners
// until one slice is left, so only k values a row ever leave the device.

#include "common.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32, PER_THREAD = 16, SLICE = THREADS * PER_THREAD;
constexpr int LARGEST_K = 1024;
constexpr u32 NO_ID = 0x7fffffff;

// A value and its id as one integer, of which the larger wins. 0 stands for none.
DEVICE u64 entry(float value, u32 id) {
    return id == NO_ID ? 0 : u64(sort_key(value)) << 32 | (NO_ID - id);
}

// Exactly k entries reach it, or all if there are fewer. `best` is the largest.
DEVICE u64 find_threshold(const u64 (&entries)[PER_THREAD], u64 best, u32 k) {
    __shared__ u32 counts[2][WARPS];
    u64 threshold = 0;
    for (int bit = 63, turn = 0; bit >= 0; --bit) {
        const u64 trial = threshold | u64(1) << bit;
        if (trial > best) continue;
        u32 count = 0;
        UNROLL for (int i = 0; i < PER_THREAD; ++i) count += entries[i] >= trial;
        count = __reduce_add_sync(WARP, count);
        if (lane_id() == 0) counts[turn][warp_id()] = count;
        __syncthreads();
        count = __reduce_add_sync(WARP, lane_id() < WARPS ? counts[turn][lane_id()] : 0);
        turn ^= 1;
        if (count >= k) threshold = trial;
        if (count == k) break;
    }
    return max(threshold, u64(1));
}

// `totals`, if given, gets each slice's log(sum(exp(value))).
KERNEL void __launch_bounds__(THREADS, 2)
    top(const float *values, const int *ids, float *top_values, int *top_ids, float *totals,
        int width, int k) {
    __shared__ u64 winners[LARGEST_K], sorted[LARGEST_K];
    __shared__ int found;
    for (int i = threadIdx.x; i < k; i += THREADS) sorted[i] = 0;
    if (threadIdx.x == 0) found = 0;
    begin_kernel();
    const u64 row = u64(blockIdx.x) * width, slice = u64(blockIdx.x) * gridDim.y + blockIdx.y;
    u64 entries[PER_THREAD];
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const int at = blockIdx.y * SLICE + i * THREADS + threadIdx.x;
        entries[i] = at < width ? entry(values[row + at], ids ? ids[row + at] : at) : 0;
    }

    u64 best = 0;
    UNROLL for (const u64 entry : entries) best = max(best, entry);
    best = block_max(best);
    const u64 threshold = k == 1 ? best : find_threshold(entries, best, k);
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (entries[i] && entries[i] >= threshold) winners[atomicAdd(&found, 1)] = entries[i];
    __syncthreads();
    for (int i = threadIdx.x; i < found; i += THREADS) {
        int rank = 0;
        for (int other = 0; other < found; ++other) rank += winners[other] > winners[i];
        sorted[rank] = winners[i];
    }
    __syncthreads();
    for (int rank = threadIdx.x; rank < k; rank += THREADS) {
        top_values[slice * k + rank] = from_sort_key(sorted[rank] >> 32);
        top_ids[slice * k + rank] = NO_ID - u32(sorted[rank]);
    }

    if (!totals) return;
    const float largest = fmaxf(from_sort_key(best >> 32), -3e38f);
    float sum = 0.0f;
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (entries[i]) sum += expf(from_sort_key(entries[i] >> 32) - largest);
    sum = block_sum(sum);
    if (threadIdx.x == 0) totals[slice] = largest + logf(sum);
}
