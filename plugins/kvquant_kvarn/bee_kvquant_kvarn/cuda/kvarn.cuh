// A KVarN page on CUDA: value = (code * scale[row] + zero[row]) * other[column], still rotated.
//
// Given   BITS, OF_KEYS, and the bounds of format.py. Rows are channels in keys, tokens in values.
// Page    The header has the channels' float16 vectors: scale and zero, or other. A strip has its
//         tokens' vectors, and then BITS words for each 32 channels of a token.
// Error   The reference's method with fewer rounds. A decoded value is rounded to float16 twice.

struct Codec {
    using Packed = Codes<BITS, 32>;
    static constexpr bool PLAIN = false;
    static constexpr int SCRATCH_BYTES = 0;
    static constexpr int HEADER_BYTES = (OF_KEYS ? 4 : 2) * HEAD_DIM;
    static constexpr int WORDS_AT = (OF_KEYS ? 2 : 4) * STRIP_TOKENS;
    static constexpr int STRIP_BYTES = WORDS_AT + STRIP_TOKENS * HEAD_DIM * BITS / 8;
    static constexpr int HIGHEST = (1 << BITS) - 1;
    static constexpr float FINITE = 65000.0f;  // It stays so when it is rounded twice.

    static DEVICE int word_at(u32 token, u32 channel, int word) {
        return WORDS_AT + code_word_at<BITS>(token, channel, word);
    }

    static DEVICE void decode(const u8 *header, const u8 *strip, u32 token, u32 channel,
                              Pair (&out)[16]) {
        u32 words[BITS];
        UNROLL for (int i = 0; i < BITS; ++i)
            words[i] = read<u32>(strip + word_at(token, channel, i));
        read_channels(header, channel, out);
        if (OF_KEYS) {
            Pair zeros[16];
            read_channels(header + 2 * HEAD_DIM, channel, zeros);
            const Pair other = low_twice(read<u16>(strip + 2 * token));
            UNROLL for (int i = 0; i < 16; ++i)
                out[i] = mul2(fma2(Packed::get(words, i, 0), out[i], zeros[i]), other);
        } else {
            const Pair both = read<u32>(strip + 4 * token);
            UNROLL for (int i = 0; i < 16; ++i)
                out[i] =
                    mul2(fma2(Packed::get(words, i, 0), low_twice(both), high_twice(both)), out[i]);
        }
    }

    static DEVICE u8 *strip_of(u8 *page, int token) {
        return page + HEADER_BYTES + token / STRIP_TOKENS * STRIP_BYTES;
    }

    // Store a line's first or second float16, and return it as it was rounded.
    static DEVICE float store(u8 *page, int line, int second, float value) {
        u8 *place = page + 2 * second * HEAD_DIM + channel_at(line - PAGE_TOKENS);
        if (line < PAGE_TOKENS)
            place = strip_of(page, line) + line % STRIP_TOKENS * (OF_KEYS ? 2 : 4) + 2 * second;
        write(place, to_half(value));
        return from_half(to_half(value));
    }

    // The nearest code, or one nearer zero if that would overflow.
    static DEVICE u32 code_of(float value, float scale, float zero, float other) {
        value = clamp(value, -FINITE, FINITE);
        const float code = clamp(rintf((value / other - zero) / fmaxf(scale, 1e-20f)), 0, HIGHEST);
        const float decoded = fmaf(code, scale, zero) * other;
        return fabsf(decoded) <= FINITE ? code : clamp(code - copysignf(1, decoded), 0, HIGHEST);
    }

    static DEVICE void encode_page(const u16 *tokens, int skip, u8 *page) {
        __shared__ Balance balance;
        balance.find(tokens, skip);
        // Balancing has no more use for these.
        float *scales = balance.best, *zeros = balance.logs, *smallest = balance.deviations;
        each_line(FIRST_ROW, ROW_COUNT, [&](int row) {
            float low = infinity(), high = -infinity();
            balance.along(row,
                          [&](float value) { low = fminf(low, value), high = fmaxf(high, value); });
            low = clamp(low, -FINITE, FINITE), high = clamp(high, -FINITE, FINITE);
            scales[row] = store(page, row, 0, (high - low) / HIGHEST);
            zeros[row] = store(page, row, 1, low);
            smallest[row] = fmaxf(fmaxf(low, -high), scales[row] / 2);
        });
        // So every row has a level that is finite in every column.
        const float most_other = FINITE / fmaxf(largest(smallest + FIRST_ROW, ROW_COUNT), 1e-20f);
        each_line(FIRST_COLUMN, COLUMN_COUNT, [&](int column) {
            scales[column] =
                store(page, column, 0, fminf(1.0f / balance.factors[column], most_other));
        });

        for (int i = threadIdx.x; i < PAGE_TOKENS * HEAD_DIM / 32; i += blockDim.x) {
            const int token = i % PAGE_TOKENS, first = i / PAGE_TOKENS * 32;
            Pair pairs[16];
            read_pairs(reinterpret_cast<const u8 *>(balance.token(token) + first), pairs);
            u32 words[BITS] = {};
            UNROLL for (int n = 0; n < 32; ++n) {
                const int channel = PAGE_TOKENS + first + n;
                const int row = OF_KEYS ? channel : token, column = OF_KEYS ? token : channel;
                const float value = from_half(pairs[n / 2] >> n % 2 * 16);
                Packed::put(words, n, code_of(value, scales[row], zeros[row], scales[column]));
            }
            UNROLL for (int n = 0; n < BITS; ++n)
                write(strip_of(page, token) + word_at(token, first, n), words[n]);
        }
    }
};
