// The part of metal_stdlib that needs other threads, or a maths library, for threads.c.

extern "C" {
void emu_barrier(int line);
uint emu_simd(int operation, uint bits, uint argument, int line);
int emu_matrix_call();
void emu_multiply_by_lanes(thread float* elements, int line);
void emu_declare(threadgroup void* memory, uint nbytes);
}

EMU_INLINE float exp(float x) { return __builtin_expf(x); }
EMU_INLINE float log(float x) { return __builtin_logf(x); }
namespace precise {
EMU_INLINE float tanh(float x) { return __builtin_tanhf(x); }
}

EMU_INLINE void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { emu_barrier(line); }

// The operations are numbered as in threads.c.
#define EMU_ACROSS(name, T, operation)                                  \
    EMU_INLINE T name(T x, int line = __builtin_LINE()) {               \
        return as_type<T>(emu_simd(operation, as_type<uint>(x), 0, line)); \
    }
EMU_ACROSS(simd_sum, float, 0) EMU_ACROSS(simd_max, float, 1) EMU_ACROSS(simd_min, uint, 2)
EMU_INLINE float simd_shuffle_xor(float x, ushort mask, int line = __builtin_LINE()) {
    return as_type<float>(emu_simd(3, as_type<uint>(x), mask, line));
}

// One lane of each SIMD group holds the whole matrix and does the work. The others only count
// their calls, so that divergence shows.
typedef float emu_row __attribute__((ext_vector_type(8), aligned(16)));
// But once thread_elements() is used, each lane holds its own two elements, as on the device.
template <class T> struct emu_matrix {
    emu_row rows[8];
    float own[2];
    bool by_lanes = false;
    thread float* thread_elements() thread {
        by_lanes = true;
        return own;
    }
};
typedef emu_matrix<half> simdgroup_half8x8;
typedef emu_matrix<float> simdgroup_float8x8;

#define EMU_ELEMENTS for (int r = 0; r < 8; r++) for (int c = 0; c < 8; c++)
#define EMU_AT(rows, r, c) ((thread float*)(rows))[8 * (r) + (c)]
#define EMU_OUTLINED static __attribute__((noinline))

template <class T, int size> EMU_INLINE emu_matrix<T> make_filled_simdgroup_matrix(T x) {
    emu_matrix<T> m;
    for (int r = 0; r < size; r++) m.rows[r] = (emu_row)(x);
    m.own[0] = m.own[1] = x;
    return m;
}

#define EMU_LOAD(T)                                                                          \
    EMU_OUTLINED void simdgroup_load(thread emu_matrix<T>& m, threadgroup const T* from,     \
                                     ulong pitch, ulong2 origin = ulong2(0, 0),              \
                                     bool transposed = false) {                              \
        typedef T stored_row __attribute__((ext_vector_type(8), aligned(sizeof(T))));        \
        if (!emu_matrix_call()) return;                                                      \
        from += origin.y * pitch + origin.x;                                                 \
        emu_row rows[8];                                                                     \
        for (int r = 0; r < 8; r++) {                                                        \
            stored_row stored = *(threadgroup const stored_row*)(from + r * pitch);          \
            m.rows[r] = rows[r] = __builtin_convertvector(stored, emu_row);                  \
        }                                                                                    \
        if (transposed) EMU_ELEMENTS EMU_AT(m.rows, r, c) = EMU_AT(rows, c, r);              \
    }
EMU_LOAD(half) EMU_LOAD(float)

#define EMU_STORE(space)                                                                       \
    EMU_OUTLINED void simdgroup_store(thread const simdgroup_float8x8& m, space float* to,     \
                                      ulong pitch) {                                           \
        if (emu_matrix_call()) EMU_ELEMENTS to[r * pitch + c] = EMU_AT(m.rows, r, c);          \
    }
EMU_STORE(threadgroup) EMU_STORE(device)

template <class T>
EMU_OUTLINED void simdgroup_multiply_accumulate(thread simdgroup_float8x8& out,
                                                thread const emu_matrix<T>& a,
                                                thread const emu_matrix<T>& b,
                                                thread const simdgroup_float8x8& start,
                                                int line = __builtin_LINE()) {
    if (a.by_lanes) {
        float elements[] = {a.own[0], a.own[1], b.own[0], b.own[1], start.own[0], start.own[1]};
        emu_multiply_by_lanes(elements, line);
        out.thread_elements()[0] = elements[4];
        out.thread_elements()[1] = elements[5];
        return;
    }
    if (!emu_matrix_call()) return;
    for (int r = 0; r < 8; r++) {
        emu_row sum = start.rows[r];
        _Pragma("unroll") for (int k = 0; k < 8; k++) sum += EMU_AT(a.rows, r, k) * b.rows[k];
        out.rows[r] = sum;
    }
}

EMU_OUTLINED void simdgroup_multiply(thread simdgroup_float8x8& out,
                                     thread const simdgroup_float8x8& a,
                                     thread const simdgroup_float8x8& b) {
    simdgroup_float8x8 zero = make_filled_simdgroup_matrix<float, 8>(0.0f);
    simdgroup_multiply_accumulate(out, a, b, zero);
}
