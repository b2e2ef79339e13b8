// The part of metal_stdlib that needs other threads, or a maths library, for an NVIDIA card.

#define EMU_WARP 0xffffffffu
#define EMU_UNROLL _Pragma("unroll")

EMU_INLINE float exp(float x) { return __nvvm_ex2_approx_f(x * 1.44269504f); }
EMU_INLINE float log(float x) { return __nvvm_lg2_approx_f(x) * 0.69314718f; }
namespace precise {
EMU_INLINE float tanh(float x) { return 1.0f - 2.0f / (exp(2.0f * x) + 1.0f); }
}

// Without the clobber, clang 14 assumes that the barrier leaves threadgroup arrays unchanged.
EMU_INLINE void threadgroup_barrier(mem_flags) {
    __syncthreads();
    __asm__ volatile("" ::: "memory");
}

EMU_INLINE float simd_shuffle_xor(float x, ushort mask) {
    return __nvvm_shfl_sync_bfly_f32(EMU_WARP, x, mask, 31);
}

#define EMU_ACROSS(name, T, joined)                                  \
    EMU_INLINE T name(T x) {                                         \
        EMU_UNROLL for (ushort mask = 16; mask; mask /= 2) {         \
            T y = as_type<T>(simd_shuffle_xor(as_type<float>(x), mask)); \
            x = joined;                                              \
        }                                                            \
        return x;                                                    \
    }
EMU_ACROSS(simd_sum, float, x + y) EMU_ACROSS(simd_max, float, max(x, y))
EMU_ACROSS(simd_min, uint, min(x, y))

// A lane holds two neighbours in a row. They are those of the card's `mma` instruction until
// thread_elements() is used, and those of Apple's GPUs from then on.
struct simdgroup_float8x8 {
    float own[2];
    bool by_lanes;
    thread float* thread_elements() thread {
        by_lanes = true;
        return own;
    }
};

// `mma` wants its right operand by columns, so both forms are loaded. The unused one is dropped.
struct simdgroup_half8x8 { half2 in_row, in_column; };

EMU_INLINE uint emu_lane() { return __nvvm_read_ptx_sreg_tid_x() % 32; }

EMU_INLINE ulong emu_element(ulong pitch, uint second, bool transposed) {
    uint row = emu_lane() / 4, column = emu_lane() % 4 * 2 + second;
    return transposed ? column * pitch + row : row * pitch + column;
}

template <class T, int size> EMU_INLINE simdgroup_float8x8 make_filled_simdgroup_matrix(T x) {
    simdgroup_float8x8 m;
    m.own[0] = m.own[1] = x;
    m.by_lanes = false;
    return m;
}

EMU_INLINE void simdgroup_load(thread simdgroup_half8x8& m, threadgroup const half* from,
                               ulong pitch, ulong2 origin = ulong2(0, 0), bool transposed = false) {
    from += origin.y * pitch + origin.x;
    EMU_UNROLL for (uint i = 0; i < 2; i++) {
        m.in_row[i] = from[emu_element(pitch, i, transposed)];
        m.in_column[i] = from[emu_element(pitch, i, !transposed)];
    }
}

EMU_INLINE void simdgroup_load(thread simdgroup_float8x8& m, threadgroup const float* from,
                               ulong pitch) {
    EMU_UNROLL for (uint i = 0; i < 2; i++) m.own[i] = from[emu_element(pitch, i, false)];
    m.by_lanes = false;
}

#define EMU_STORE(space)                                                                          \
    EMU_INLINE void simdgroup_store(thread const simdgroup_float8x8& m, space float* to,          \
                                    ulong pitch) {                                                \
        EMU_UNROLL for (uint i = 0; i < 2; i++) to[emu_element(pitch, i, false)] = m.own[i];      \
    }
EMU_STORE(threadgroup) EMU_STORE(device)

// The instruction takes 16 rows, of which the last 8 are zeros here.
EMU_INLINE void simdgroup_multiply_accumulate(thread simdgroup_float8x8& out,
                                              thread const simdgroup_half8x8& a,
                                              thread const simdgroup_half8x8& b,
                                              thread const simdgroup_float8x8& start) {
    float first = start.own[0], second = start.own[1], third = 0.0f, fourth = 0.0f;
    __asm__ volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(first), "+f"(second), "+f"(third), "+f"(fourth)
                     : "r"(as_type<uint>(a.in_row)), "r"(0u), "r"(as_type<uint>(b.in_column)));
    out.own[0] = first;
    out.own[1] = second;
}

EMU_INLINE float emu_fetch(float x, uint row, uint pair, bool by_lanes) {
    uint apples = row / 4 * 16 + pair / 2 * 8 + row % 4 * 2 + pair % 2;
    return __nvvm_shfl_sync_idx_f32(EMU_WARP, x, by_lanes ? apples : 4 * row + pair, 31);
}

EMU_INLINE void simdgroup_multiply_accumulate(thread simdgroup_float8x8& out,
                                              thread const simdgroup_float8x8& a,
                                              thread const simdgroup_float8x8& b,
                                              thread const simdgroup_float8x8& start) {
    uint lane = emu_lane();
    uint row = a.by_lanes ? lane / 16 * 4 + lane / 2 % 4 : lane / 4;
    uint pair = a.by_lanes ? lane / 8 % 2 * 2 + lane % 2 : lane % 4;
    float first = start.own[0], second = start.own[1];
    EMU_UNROLL for (uint k = 0; k < 8; k++) {
        float left = emu_fetch(a.own[k % 2], row, k / 2, a.by_lanes);
        first = fma(left, emu_fetch(b.own[0], k, pair, a.by_lanes), first);
        second = fma(left, emu_fetch(b.own[1], k, pair, a.by_lanes), second);
    }
    out.own[0] = first;
    out.own[1] = second;
}

EMU_INLINE void simdgroup_multiply(thread simdgroup_float8x8& out,
                                   thread const simdgroup_float8x8& a,
                                   thread const simdgroup_float8x8& b) {
    simdgroup_float8x8 zero = make_filled_simdgroup_matrix<float, 8>(0.0f);
    simdgroup_multiply_accumulate(out, a, b, zero);
}
