// Stands in for kernels/ptx.cuh and for CUDA's built-ins, so that the kernels build for the CPU.
#pragma once

#include <math.h>

#include "threads.h"

#define DEVICE inline
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using Pair = u32;

struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

template <class T>
T min(T a, T b) {
    return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
    return a > b ? a : b;
}
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __fdividef(float a, float b) { return a / b; }
#define __logf logf
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float fast_exp2(float x) { return exp2f(x); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline u32 __funnelshift_l(u32 low, u32 high, u32 by) {
    return (u64(high) << 32 | low) << by >> 32;
}
template <class T>
T atomicAdd(T *counter, T amount) {
    return (*counter += amount) - amount;
}
inline u32 mask_or(u32 bits, u32 mask, u32 others) { return (bits & mask) | others; }

inline u32 __brev(u32 bits) {
    u32 reversed = 0;
    for (int i = 0; i < 32; ++i) reversed |= (bits >> i & 1) << (31 - i);
    return reversed;
}

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
    if (selector & 0x8888) __builtin_trap();
    u32 picked = 0;
    for (int i = 0; i < 4; ++i)
        picked |= u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
    return picked;
}

inline float from_half(u16 half) { return __builtin_bit_cast(_Float16, half); }
inline float high_of(Pair pair) { return from_half(pair >> 16); }
inline Pair low_twice(Pair pair) { return (pair & 0xffff) * 0x10001; }
inline Pair high_twice(Pair pair) { return (pair >> 16) * 0x10001; }

inline Pair to_pair(float low, float high) {
    return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high)))
                                                        << 16;
}

inline Pair sub2(Pair a, Pair b) {
    return to_pair(from_half(a) - from_half(b), high_of(a) - high_of(b));
}
inline Pair mul2(Pair a, Pair b) {
    return to_pair(from_half(a) * from_half(b), high_of(a) * high_of(b));
}

inline Pair fma2(Pair a, Pair b, Pair c) {
    return to_pair(from_half(a) * from_half(b) + from_half(c),
                   high_of(a) * high_of(b) + high_of(c));
}

inline Pair finite2(Pair a) {
    const auto finite = [](float x) { return fmaxf(fminf(x, 65504.0f), -65504.0f); };
    return to_pair(finite(from_half(a)), finite(high_of(a)));
}

inline void __syncthreads() { emulator::pause(emulator::WITH_BLOCK); }
inline bool __syncthreads_or(bool vote) {
    static bool votes[emulator::MOST_THREADS];
    votes[threadIdx.x] = vote;
    __syncthreads();
    const bool any = memchr(votes, true, blockDim.x);
    __syncthreads();
    return any;
}
inline void __threadfence() {}
inline void __syncwarp() { emulator::pause(emulator::WITH_WARP); }
template <class T>
T __shfl_sync(u32, T value, int lane) {
    return emulator::exchange(value)[lane];
}
template <class T>
T __shfl_xor_sync(u32, T value, int by) {
    return emulator::exchange(value)[threadIdx.x % 32 ^ by];
}

template <class Join>
u32 reduce(u32 value, Join join) {
    const u32 *all = emulator::exchange(value);
    for (int lane = 0; lane < 32; ++lane) value = join(value, all[lane]);
    return value;
}

inline u32 __reduce_min_sync(u32, u32 value) { return reduce(value, min<u32>); }
inline u32 __reduce_max_sync(u32, u32 value) { return reduce(value, max<u32>); }
inline u32 __reduce_or_sync(u32, u32 value) {
    return reduce(value, [](u32 a, u32 b) { return a | b; });
}
inline u32 __reduce_add_sync(u32, u32 value) {
    return reduce(value, [](u32 a, u32 b) { return a + b; }) - value;
}
inline u32 __ballot_sync(u32 warp, bool vote) {
    return __reduce_or_sync(warp, u32(vote) << threadIdx.x % 32);
}

__attribute__((noinline)) inline void mma(float (&sums)[4], Pair a0, Pair a1, Pair a2, Pair a3,
                                          Pair b0, Pair b1) {
    using Four = float __attribute__((vector_size(16)));
    struct Share {
        Four rows[2], column;
    };
    const auto four = [](Pair a, Pair b) {
        return Four{from_half(a), high_of(a), from_half(b), high_of(b)};
    };
    const Share *all = emulator::exchange(Share{{four(a0, a2), four(a1, a3)}, four(b0, b1)});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; ++i) {
        Four sum = {};
        for (int k = 0; k < 4; ++k)
            sum += all[4 * g + k].rows[i / 2] * all[4 * (2 * t + i % 2) + k].column;
        sums[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

template <bool TRANSPOSED>
uint4 matrices(const u16 *row) {
    const u16 *const *rows = emulator::exchange(row);
    const int g = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    const auto at = [&](int m, int column) -> u32 {
        return TRANSPOSED ? rows[8 * m + column][g] : rows[8 * m + g][column];
    };
    const auto pair = [&](int m) { return at(m, c) | at(m, c + 1) << 16; };
    return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint4 load_matrices(const u16 *row) { return matrices<false>(row); }
inline uint4 load_matrices_transposed(const u16 *row) { return matrices<true>(row); }
inline u8 *dynamic_shared() { return emulator::shared; }
inline uint4 stream16(const u8 *source) { return *reinterpret_cast<const uint4 *>(source); }
inline uint2 stream8(const u8 *source) { return *reinterpret_cast<const uint2 *>(source); }
inline void start_copy16(void *shared, const void *global) {
    *static_cast<uint4 *>(shared) = *static_cast<const uint4 *>(global);
}
inline void start_cached_copy16(void *shared, const void *global) { start_copy16(shared, global); }
inline void await_copies() {}
inline void prefetch_line(const void *) {}
inline void admit_next_kernel() {}
inline void await_earlier_kernels() {}
