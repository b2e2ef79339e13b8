// The machine instructions that the kernels name. Only ptx_hopper.cuh also holds assembly, and no
// file needs a toolkit header.
//
// A `u16` holds one float16. A `Pair` holds two, the first in its low bits.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using Pair = u32;

// Float16 arithmetic.

DEVICE Pair to_pair(float low, float high) {
    Pair pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float from_half(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE Pair low_twice(Pair pair) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
    return pair;
}

DEVICE Pair high_twice(Pair pair) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
    return pair;
}

DEVICE Pair sub2(Pair a, Pair b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Pair mul2(Pair a, Pair b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE Pair fma2(Pair a, Pair b, Pair c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Infinity and NaN become the largest float16.
DEVICE Pair finite2(Pair a) {
    asm("min.f16x2 %0, %0, %1; max.f16x2 %0, %0, %2;" : "+r"(a) : "r"(0x7bff7bff), "r"(0xfbfffbff));
    return a;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Bits.

// Each of the selector's low four nibbles, which must be under 8, picks a byte of (low, high).
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// (bits & mask) | others, which the compiler would split in two when both are constants.
DEVICE u32 mask_or(u32 bits, u32 mask, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
}

// Tensor cores. In a fragment, lane 4g + t holds columns 2t and 2t + 1 of row g of an 8x8 matrix.

// sums[16x8] += a[16x16] * b[16x8]. Each column of the result depends on that column of b alone.
DEVICE void mma(float (&sums)[4], Pair a0, Pair a1, Pair a2, Pair a3, Pair b0, Pair b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

DEVICE u32 shared_address(const void *pointer) {
    return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Four 8x8 matrices from shared memory. Lane 8m + r points at row r of matrix m.
DEVICE uint4 load_matrices(const u16 *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

DEVICE uint4 load_matrices_transposed(const u16 *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row))
                 : "memory");
    return m;
}

// Memory.

DEVICE u8 *dynamic_shared() {
    extern __shared__ __align__(16) u8 bytes[];
    return bytes;
}

DEVICE u64 evict_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Weights are read once, so they leave both caches to activations, tables and the kernels' code.
DEVICE uint4 stream16(const u8 *source) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(source), "l"(evict_first()));
    return v;
}

DEVICE uint2 stream8(const u8 *source) {
    uint2 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
                 : "=r"(v.x), "=r"(v.y)
                 : "l"(source), "l"(evict_first()));
    return v;
}

DEVICE void start_copy16(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

// For a table that every block copies. Without the L1 cache, they all queue for the same few lines.
DEVICE void start_cached_copy16(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void prefetch_line(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// From sm_90 on a kernel starts while those before it still run, and may read weights and the
// step's tables. Every thread must call `await_earlier_kernels` before it touches anything else,
// and before it returns: the next kernel waits for this one alone.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
