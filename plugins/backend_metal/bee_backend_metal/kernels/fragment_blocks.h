// The cache types q8_0, q5_1, q5_0, q4_1, q4_0 and iq4_nl, in blocks of 32 channels.
//
// Layout  The mean; a half scale for each block, with a half minimum beside it if the type has
//         one; the codes. A value is mean + scale * LEVELS[code] + minimum.
// Host    Declares BITS, HAS_MINIMUM, IS_EVEN (the levels are consecutive) and LEVELS.

#define STAGED_LEVELS (IS_EVEN != 0 ? 1 : 1 << BITS)

enum {
    FACTORS = 1 + HAS_MINIMUM,
    CODES_AT = 2 * HEAD_DIM + 2 * FACTORS * PAGE_TOKENS * HEAD_DIM / 32,
};

inline void encode(device const half* values, threadgroup const float* mean, uint token,
                   device uchar* page) {
    write_mean(page, mean, token);
    for (uint first = 0; first < HEAD_DIM; first += 32) {
        float least = -LOWEST, most = LOWEST;
        for (uint c = first; c < first + 32; c++) {
            least = min(least, float(values[c]) - mean[c]);
            most = max(most, float(values[c]) - mean[c]);
        }
        // Without a minimum, the longer side of the levels goes to the value of greatest size.
        float minimum = HAS_MINIMUM != 0 ? float(finite_half(least)) : 0.0f;
        float exact = HAS_MINIMUM != 0 ? (most - minimum) / LEVELS[(1 << BITS) - 1]
                                       : (most > -least ? most : least) / LEVELS[0];
        float scale = float(finite_half(exact));
        uint at = token * HEAD_DIM + first;
        device half* factors = (device half*)page + HEAD_DIM + at / 32 * FACTORS;
        factors[0] = half(scale);
        if (HAS_MINIMUM != 0) factors[1] = half(minimum);

        float inverse = scale == 0.0f ? 0.0f : 1.0f / scale;
        for (uint octet = 0; octet < 4; octet++) {
            uint codes[8];
            for (uint i = 0; i < 8; i++) {
                uint c = first + 8 * octet + i;
                float target = (float(values[c]) - mean[c] - minimum) * inverse;
                codes[i] = nearest_level(LEVELS, BITS, target);
            }
            write_codes(page + CODES_AT, BITS, at / 8 + octet, codes);
        }
    }
}

inline void decode(device const uchar* page, uint token, uint channel,
                   threadgroup const float* levels, thread float4* out) {
    uint at = token * HEAD_DIM + channel;
    device const half* factors = (device const half*)page + HEAD_DIM + at / 32 * FACTORS;
    float scale = float(factors[0]);
    float minimum = HAS_MINIMUM != 0 ? float(factors[1]) : 0.0f;
    uint codes[8];
    read_codes(page + CODES_AT, BITS, at / 8, codes);
    UNROLL for (uint i = 0; i < 2; i++) {
        float4 chosen = float4(0.0f);
        UNROLL for (uint j = 0; j < 4; j++) {
            uint code = codes[4 * i + j];
            chosen[j] = IS_EVEN != 0 ? LEVELS[0] + float(code) : levels[code];
        }
        out[i] = fma(chosen, float4(scale), read_mean(page, channel + 4 * i) + float4(minimum));
    }
}
