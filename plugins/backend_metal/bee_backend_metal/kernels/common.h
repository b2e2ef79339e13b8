// What every kernel file starts with, after metal_stdlib and the host's constants.
//
// The kernels keep to a small part of the Metal Shading Language, and assume SIMD groups of 32.
// Buffer 0 is always a struct of 32-bit arguments. They are compiled with safe math.

#define UNROLL _Pragma("clang loop unroll(full)")
#define LANES 32
#define LARGEST_HALF 65504.0f
#define LOWEST (-1.0e30f)  // Stands for minus infinity, which could turn into NaN.

// Round as the cache does: overflow is clamped, and NaN becomes zero.
inline half finite_half(float x) {
    bool is_nan = (as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u;
    return half(is_nan ? 0.0f : clamp(x, -LARGEST_HALF, LARGEST_HALF));
}

inline half4 clamped_half4(float4 x) {
    return half4(clamp(x, float4(-LARGEST_HALF), float4(LARGEST_HALF)));
}

inline float logistic(float x) {
    return 1.0f / (1.0f + exp(min(-x, 80.0f)));
}

inline float silu(float x) {
    return x * logistic(x);
}

// One of the size / 2 independent steps in a stage of the Walsh-Hadamard transform.
inline void butterfly(threadgroup float* values, uint pair, uint span) {
    uint low = 2 * pair - (pair & (span - 1));
    float a = values[low], b = values[low + span];
    values[low] = a + b;
    values[low + span] = a - b;
}

inline float sum_of_four(float4 x) {
    return (x.x + x.y) + (x.z + x.w);
}

// The sum over each aligned run of four lanes, the same in all four.
inline float sum_of_four_lanes(float x) {
    x += simd_shuffle_xor(x, 1);
    return x + simd_shuffle_xor(x, 2);
}
