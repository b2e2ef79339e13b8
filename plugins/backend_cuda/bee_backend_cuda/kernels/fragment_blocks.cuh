// Core's block types, q8_0 to q4_0 and iq4_nl. Given: BITS, MINIMUM, EVEN and LEVELS.
//
// Page    The header is the float16 mean. A strip has float16 scales [block][token], minima
//         likewise, and BITS words of codes for each block.
// Error   The reference's codes. Decoding rounds to float16, twice for a type with a minimum.

struct Codec {
    static constexpr bool PLAIN = false;
    static constexpr int FACTOR_BYTES = 2 * STRIP_TOKENS * HEAD_DIM / 32,
                         CODES_AT = (1 + MINIMUM) * FACTOR_BYTES;
    static constexpr int HEADER_BYTES = 2 * HEAD_DIM,
                         STRIP_BYTES = CODES_AT + STRIP_TOKENS * HEAD_DIM * BITS / 8;
    static constexpr int SCRATCH_BYTES = 0;
    static constexpr int COUNT = 1 << BITS, LOWEST = LEVELS[0], HIGHEST = LEVELS[COUNT - 1];
    using Packed = Codes<BITS, 32>;

    static DEVICE int scale_at(u32 token, u32 channel) {
        return 2 * (channel / 32 * STRIP_TOKENS + token % STRIP_TOKENS);
    }

    static DEVICE int word_at(u32 token, u32 channel, int word) {
        return CODES_AT + code_word_at<BITS>(token, channel, word);
    }

    static DEVICE void decode(const u8 *header, const u8 *strip, u32 token, u32 channel,
                              Pair (&out)[16]) {
        u32 words[BITS];
        UNROLL for (int i = 0; i < BITS; ++i)
            words[i] = read<u32>(strip + word_at(token, channel, i));
        const u8 *factors = strip + scale_at(token, channel);
        const Pair scale = low_twice(read<u16>(factors));
        const Pair less = MINIMUM ? low_twice(read<u16>(factors + FACTOR_BYTES) ^ 0x8000) : 0;
        if constexpr (EVEN) {
            UNROLL for (int i = 0; i < 16; ++i) out[i] = Packed::get(words, i, -LOWEST);
        } else {
            constexpr Levels levels(LEVELS, EVEN ? 0 : COUNT);
            UNROLL for (int i = 0; i < 4; ++i) levels.expand(words[i], out + 4 * i);
        }
        Pair mean[16];
        read_channels(header, channel, mean);
        UNROLL for (int i = 0; i < 16; ++i)
            out[i] = finite2(fma2(out[i], scale, MINIMUM ? sub2(mean[i], less) : mean[i]));
    }

    // The nearest level, the lower one on a tie.
    static DEVICE u32 nearest(float target) {
        if (EVEN) return fminf(fmaxf(ceilf(target - 0.5f), LOWEST), HIGHEST) - LOWEST;
        u32 code = 0;
        UNROLL for (int i = 1; i < (EVEN ? 0 : COUNT); ++i)
            code += target > 0.5f * (LEVELS[i - 1] + LEVELS[i]);
        return code;
    }

    static DEVICE void encode(const u16 *tokens, const u16 *mean, int skip, int token, u8 *header,
                              u8 *strip, u8 *) {
        for (int channel = lane_id(); channel < HEAD_DIM; channel += 32) {
            if (token == 0) write(header + channel_at(channel), mean[channel]);
            float value = from_half(tokens[token * HEAD_DIM + channel]) - from_half(mean[channel]);
            if (token < skip) value = 0.0f;
            u16 scale, minimum = 0;
            if (MINIMUM) {
                minimum = to_half(-warp_max(-value));
                value -= from_half(minimum);
                scale = to_half(warp_max(value) / HIGHEST);
            } else {
                const u32 extremes = __ballot_sync(WARP, fabsf(value) == warp_max(fabsf(value)));
                scale =
                    to_half(__shfl_sync(WARP, value, __ffs(extremes) - 1) / (MINIMUM ? 1 : LOWEST));
            }
            const u32 code = nearest(from_half(scale) == 0.0f ? 0.0f : value / from_half(scale));
            u32 words[BITS] = {};
            if (EVEN)
                Packed::put(words, lane_id(), code);
            else
                words[lane_id() / 8] = code << lane_id() % 8 * 4;
            UNROLL for (int i = 0; i < BITS; ++i) words[i] = __reduce_or_sync(WARP, words[i]);
            if (lane_id() != 0) continue;
            UNROLL for (int i = 0; i < BITS; ++i)
                write(strip + word_at(token, channel, i), words[i]);
            write(strip + scale_at(token, channel), scale);
            if (MINIMUM) write(strip + scale_at(token, channel) + FACTOR_BYTES, minimum);
        }
    }
};
