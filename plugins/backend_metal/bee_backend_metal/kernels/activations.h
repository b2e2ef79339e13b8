// The activations, numbered as in lowering/rowwise.py. 0 is none.

#define SILU 1
#define GELU 2
#define GELU_TANH 3
// The two factors of the clamped SwiGLU.
#define CLAMPED_GATE 4
#define CLAMPED_UP 5
#define SWIGLU_LIMIT 7.0f

// Metal has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
inline float normal_distribution(float x) {
    float z = fabs(x) * 0.70710678f;
    float t = 1.0f / (1.0f + 0.3275911f * z);
    float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    float tail = 0.5f * t * (0.254829592f + t * (-0.284496736f + t * series)) * exp(-z * z);
    return x < 0.0f ? tail : 1.0f - tail;
}

inline float activate(float x, uint activation) {
    if (activation == SILU) return silu(x);
    if (activation == GELU) return x * normal_distribution(x);
    if (activation == GELU_TANH) return x * logistic(1.59576912f * (x + 0.044715f * x * x * x));
    if (activation == CLAMPED_GATE) {
        float capped = min(x, SWIGLU_LIMIT);
        return capped * logistic(1.702f * capped);
    }
    if (activation == CLAMPED_UP) return clamp(x, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1.0f;
    return x;
}
