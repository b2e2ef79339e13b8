// The k largest values of each slice of a row, largest first, ties to the lower id.
//
// A block takes SLICE values. The host runs the kernel again on the winners until one slice is
// left, so only k values a row ever leave the device.

#include "common.cuh"

constexpr int THREADS = 256, PER_THREAD = 16, SLICE = THREADS * PER_THREAD;
constexpr u32 NO_ID = 0x7fffffff;

// A value and its id as one integer, of which the larger wins.
DEVICE u64 entry(float value, u32 id) { return u64(sort_key(value)) << 32 | (NO_ID - id); }

DEVICE u64 warp_best(u64 mine) {
    const u32 high = __reduce_max_sync(WARP, u32(mine >> 32));
    return u64(high) << 32 | __reduce_max_sync(WARP, mine >> 32 == high ? u32(mine) : 0u);
}

// `totals`, if given, gets each slice's log(sum(exp(value))).
KERNEL void __launch_bounds__(THREADS) top(const float *values, const int *ids, float *top_values,
                                           int *top_ids, float *totals, int width, int k) {
    begin_kernel();
    const u64 row = u64(blockIdx.x) * width, slice = u64(blockIdx.x) * gridDim.y + blockIdx.y;
    u64 entries[PER_THREAD], mine = 0;
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const int at = blockIdx.y * SLICE + i * THREADS + threadIdx.x;
        entries[i] = at < width ? entry(values[row + at], ids ? ids[row + at] : at) : 0;
        mine = max(mine, entries[i]);
    }

    __shared__ u64 finalists[2][THREADS / 32];
    float largest = 0.0f;
    for (int rank = 0; rank < k; ++rank) {
        const u64 finalist = warp_best(mine);
        if (lane_id() == 0) finalists[rank % 2][warp_id()] = finalist;
        __syncthreads();
        const u64 best = warp_best(finalists[rank % 2][lane_id() % (THREADS / 32)]);
        if (rank == 0) largest = fmaxf(from_sort_key(best >> 32), -3e38f);
        if (threadIdx.x == 0) {
            top_values[slice * k + rank] = from_sort_key(best >> 32);
            top_ids[slice * k + rank] = NO_ID - u32(best);
        }
        if (mine == best) {
            mine = 0;
            UNROLL for (int i = 0; i < PER_THREAD; ++i)
                if (entries[i] < best) mine = max(mine, entries[i]);
        }
    }

    if (!totals) return;
    float sum = 0.0f;
    UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (entries[i]) sum += expf(from_sort_key(entries[i] >> 32) - largest);
    sum = block_sum(sum);
    if (threadIdx.x == 0) totals[slice] = largest + logf(sum);
}
