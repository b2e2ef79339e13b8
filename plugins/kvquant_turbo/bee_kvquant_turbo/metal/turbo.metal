// turbo2, turbo3 and turbo4, as a fragment for the Metal backend's attention and sealing.
//
// Layout  The mean; a half scale for each block of a token; the codes, in the backend's planes.
//         A value is mean + scale * LEVELS[code], and stays in the Hadamard basis.
// Host    Declares BITS, BLOCK, TRIES, LEVELS, and GAINS, each times the codebook's deviation.
// Error   The encoder makes the reference's choices, up to float rounding.

#define STAGED_LEVELS (1 << BITS)

enum { CODES_AT = 2 * HEAD_DIM + 2 * PAGE_TOKENS * HEAD_DIM / BLOCK };

inline void encode(device const half* values, threadgroup const float* mean, uint token,
                   device uchar* page) {
    write_mean(page, mean, token);
    for (uint first = 0; first < HEAD_DIM; first += BLOCK) {
        float energy = 0.0f;
        for (uint c = first; c < first + BLOCK; c++) {
            float x = float(values[c]) - mean[c];
            energy = fma(x, x, energy);
        }
        float to_unit = rsqrt(max(energy / float(BLOCK), 1.0e-30f));

        // Keep the gain whose levels point most nearly the block's way.
        float best_agreement = -1.0f, best_gain = 0.0f, best_energy = 1.0f;
        for (uint attempt = 0; attempt < TRIES; attempt++) {
            float gain = GAINS[attempt] * to_unit, along = 0.0f, chosen_energy = 0.0f;
            for (uint c = first; c < first + BLOCK; c++) {
                float x = float(values[c]) - mean[c];
                float chosen = LEVELS[nearest_level(LEVELS, BITS, x * gain)];
                along = fma(chosen, x, along);
                chosen_energy = fma(chosen, chosen, chosen_energy);
            }
            float agreement = along * rsqrt(chosen_energy);
            if (agreement > best_agreement) {
                best_agreement = agreement;
                best_gain = gain;
                best_energy = chosen_energy;
            }
        }

        // The scale gives the block its original length.
        uint at = token * HEAD_DIM + first;
        ((device half*)page)[HEAD_DIM + at / BLOCK] = finite_half(sqrt(energy / best_energy));
        for (uint octet = 0; octet < BLOCK / 8; octet++) {
            uint codes[8];
            for (uint i = 0; i < 8; i++) {
                uint c = first + 8 * octet + i;
                codes[i] = nearest_level(LEVELS, BITS, (float(values[c]) - mean[c]) * best_gain);
            }
            write_codes(page + CODES_AT, BITS, at / 8 + octet, codes);
        }
    }
}

inline void decode(device const uchar* page, uint token, uint channel,
                   threadgroup const float* levels, thread float4* out) {
    uint at = token * HEAD_DIM + channel;
    float4 scale = float4(float(((device const half*)page)[HEAD_DIM + at / BLOCK]));
    uint codes[8];
    read_codes(page + CODES_AT, BITS, at / 8, codes);
    UNROLL for (uint i = 0; i < 2; i++) {
        float4 chosen = float4(levels[codes[4 * i]], levels[codes[4 * i + 1]],
                               levels[codes[4 * i + 2]], levels[codes[4 * i + 3]]);
        out[i] = fma(chosen, scale, read_mean(page, channel + 4 * i));
    }
}
