// Small tools for every kernel and codec fragment: float16, reductions, element-wise functions.
//
// Kernels are compiled without fused multiply-add contraction and reduce in a fixed order, so
// two variants of a kernel give one row the same bits.
#pragma once

#include "ptx.cuh"

#define KERNEL extern "C" __global__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

constexpr u32 WARP = 0xffffffff;
constexpr float HALF_MAX = 65504.0f;
constexpr float LOG2_E = 1.44269504f;

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// A constant that the compiler keeps in a register, instead of moving it there before each use.
// Blocks have one dimension, so this adds 0.
DEVICE u32 pinned(u32 constant) { return constant + threadIdx.y; }

DEVICE void sync_copies() {
    await_copies();
    __syncthreads();
}

DEVICE void begin_kernel() {
    admit_next_kernel();
    await_earlier_kernels();
}

template <class T>
DEVICE T read(const void *source) {
    return *static_cast<const T *>(source);
}

template <class T>
DEVICE void write(void *target, T value) {
    *static_cast<T *>(target) = value;
}

// Clamp what would overflow float16, and make NaN zero.
DEVICE float within_half(float value) {
    return value == value ? fminf(fmaxf(value, -HALF_MAX), HALF_MAX) : 0.0f;
}

DEVICE u16 to_half(float value) { return to_pair(within_half(value), 0.0f); }

DEVICE float warp_sum(float value) {
    UNROLL for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(WARP, value, distance);
    return value;
}

DEVICE float warp_max(float value) {
    UNROLL for (int distance = 16; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(WARP, value, distance));
    return value;
}

DEVICE u64 warp_max(u64 value) {
    const u32 high = __reduce_max_sync(WARP, u32(value >> 32));
    return u64(high) << 32 | __reduce_max_sync(WARP, value >> 32 == high ? u32(value) : 0u);
}

DEVICE u64 block_max(u64 value) {
    __shared__ u64 largest[32];
    value = warp_max(value);
    __syncthreads();
    if (lane_id() == 0) largest[warp_id()] = value;
    __syncthreads();
    return warp_max(lane_id() < blockDim.x / 32 ? largest[lane_id()] : 0);
}

DEVICE float block_sum(float value) {
    __shared__ float sums[32];
    value = warp_sum(value);
    __syncthreads();
    if (lane_id() == 0) sums[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < blockDim.x / 32 ? sums[lane_id()] : 0.0f);
}

// An integer that sorts as the float does. NaN comes lowest, and 0 is lower still.
DEVICE u32 sort_key(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return value != value ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

enum Function {
    COPY, ADD, MULTIPLY, MINIMUM, MAXIMUM, SOFT_CAP,
    SILU, GELU, GELU_TANH, CLAMPED_SWIGLU, FUNCTIONS
};

// An activation acts on x, and is multiplied by y.
DEVICE float combine(int function, float x, float y) {
    switch (function) {
        case ADD: return x + y;
        case MULTIPLY: return x * y;
        case MINIMUM: return fminf(x, y);
        case MAXIMUM: return fmaxf(x, y);
        case SOFT_CAP: return y * tanhf(x / y);
        case SILU: return silu(x) * y;
        case GELU: return 0.5f * x * (1.0f + erff(x * 0.70710678f)) * y;
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)) * y;
        case CLAMPED_SWIGLU:
            x = fminf(x, 7.0f);
            return x * sigmoid(1.702f * x) * (fminf(fmaxf(y, -7.0f), 7.0f) + 1.0f);
        default: return x;
    }
}
