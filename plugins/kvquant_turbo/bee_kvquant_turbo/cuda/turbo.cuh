// A turbo page on CUDA: value = mean[channel] + scale[token, block] * level, still rotated.
//
// Given   BITS, BLOCK, TRELLIS, DEVIATION, LEVELS and GAINS.
// Page    The header is the float16 mean. A strip has float16 scales [block][token]; for TCQ,
//         start bytes [run][token]; then BITS words for each 32 channels of a token.
// Words   The trellis works on bit planes, so with TCQ bit i of each word belongs to channel i.
//         Otherwise nibble n serves channels n, 8 + n, 16 + n and 24 + n, as `placed` says.
// Decode  Levels fit in bytes, so byte shuffles look them up in registers, four at a time.
// Error   The reference's symbols. A decoded value is rounded to float16.

struct Codec {
    static constexpr bool PLAIN = false;
    static constexpr int SCRATCH_BYTES = TRELLIS ? sizeof(Search) : 0;
    static constexpr int STARTS_AT = 2 * STRIP_TOKENS * HEAD_DIM / BLOCK;
    static constexpr int WORDS_AT = STARTS_AT + TRELLIS * STRIP_TOKENS * HEAD_DIM / RUN;
    static constexpr int HEADER_BYTES = 2 * HEAD_DIM,
                         STRIP_BYTES = WORDS_AT + STRIP_TOKENS * HEAD_DIM * BITS / 8;
    static constexpr int INDEX_BITS = BITS + TRELLIS, PER_LANE = BLOCK / 32;

    static DEVICE int scale_at(u32 token, u32 channel) {
        return 2 * (channel / BLOCK * STRIP_TOKENS + token % STRIP_TOKENS);
    }
    static DEVICE int start_at(u32 token, u32 channel) {
        return STARTS_AT + channel / RUN * STRIP_TOKENS + token % STRIP_TOKENS;
    }

    static DEVICE int word_at(u32 token, u32 channel, int word) {
        return WORDS_AT + code_word_at<BITS>(token, channel, word);
    }

    // The part of `word` that holds this lane's code.
    static DEVICE u32 placed(u32 code, int word) {
        if (TRELLIS) return (code >> word & 1) << lane_id();
        const int eight = lane_id() / 8, nibble = lane_id() % 8 * 4;
        if (BITS == 2) return eight / 2 == word ? code << (nibble + eight % 2 * 2) : 0;
        if (BITS == 3 && eight == 3) return (code >> word & 1) << (nibble + 3);
        return eight == word ? code << nibble : 0;
    }

    // Bit `phase` of each nibble, moved to bit `to` and merged into `others`.
    static DEVICE u32 take(u32 plane, int phase, int to, u32 others) {
        return mask_or(phase > to ? plane >> (phase - to) : plane << (to - phase),
                       0x11111111u << to, others);
    }

    // These two give the 32 levels of the words.
    static DEVICE void rounded_levels(const u32 (&words)[4], Pair (&out)[16]) {
        constexpr Levels levels(LEVELS, LEVEL_COUNT);
        UNROLL for (int eight = 0; eight < 4; ++eight) {
            if (BITS == 4) {
                levels.expand(words[eight], out + 4 * eight);
                continue;
            }
            u32 nibbles = BITS == 2 ? words[eight / 2] >> eight % 2 * 2 & 0x33333333
                                    : words[eight] & 0x77777777;
            if (BITS == 3 && eight == 3)
                UNROLL for (int bit = 0; bit < 3; ++bit)
                    nibbles = take(words[bit], 3, bit, nibbles);
            UNROLL for (int i = 0; i < 4; ++i)
                out[4 * eight + i] = byte_pair(levels.of_eight(nibbles >> i / 2 * 16), i % 2, 128);
        }
    }

    // `earlier` is the first plane of the 32 channels before.
    static DEVICE void trellis_levels(const u32 (&words)[4], u32 earlier, Pair (&out)[16]) {
        constexpr Levels levels(LEVELS, LEVEL_COUNT);
        const u32 planes[4] = {subset_plane<LOW_TAPS>(earlier, words[0]),
                               subset_plane<HIGH_TAPS>(earlier, words[0]), words[1], words[2]};
        u32 bytes[4][2];  // Byte n of bytes[phase][half] is channel 16 half + 4n + phase.
        UNROLL for (int phase = 0; phase < 4; ++phase) {
            u32 low = 0;
            UNROLL for (int bit = 0; bit < 3; ++bit) low = take(planes[bit], phase, bit, low);
            const u32 top = INDEX_BITS == 4 ? take(planes[3], phase, 2, 0x32103210) : 0;
            UNROLL for (int half = 0; half < 2; ++half)
                bytes[phase][half] = INDEX_BITS == 4
                                         ? levels.of_sixteen(low >> 16 * half, top >> 16 * half)
                                         : levels.of_eight(low >> 16 * half);
        }
        UNROLL for (int pair = 0; pair < 16; ++pair) {
            const int phase = pair % 2 * 2, half = pair / 8, n = pair / 2 % 4;
            const u32 two_pairs =
                pick_bytes(bytes[phase][half], bytes[phase + 1][half], n < 2 ? 0x5140 : 0x7362);
            out[pair] = byte_pair(two_pairs, n % 2, 128);
        }
    }

    static DEVICE void decode(const u8 *header, const u8 *strip, u32 token, u32 channel,
                              Pair (&out)[16]) {
        u32 words[4] = {};
        UNROLL for (int i = 0; i < BITS; ++i)
            words[i] = read<u32>(strip + word_at(token, channel, i));
        const Pair scale = low_twice(read<u16>(strip + scale_at(token, channel)));
        read_channels(header, channel, out);
        Pair levels[16];
        if constexpr (TRELLIS) {
            const u32 earlier = channel % RUN ? read<u32>(strip + word_at(token, channel - 32, 0))
                                              : strip[start_at(token, channel)] << 24;
            trellis_levels(words, earlier, levels);
        } else {
            rounded_levels(words, levels);
        }
        UNROLL for (int i = 0; i < 16; ++i) out[i] = fma2(levels[i], scale, out[i]);
    }

    // Round at each gain, and keep the try that points most the block's way.
    static DEVICE void round_block(const float (&targets)[PER_LANE], u32 (&indices)[PER_LANE]) {
        float best = -infinity();
        for (const float gain : GAINS) {
            u32 tried[PER_LANE] = {};
            float along = 0.0f, squares = 0.0f;
            UNROLL for (int i = 0; i < PER_LANE; ++i) {
                float level = LEVELS[0];
                UNROLL for (int next = 1; next < LEVEL_COUNT; ++next)
                    if (targets[i] * gain > 0.5f * (LEVELS[next - 1] + LEVELS[next]))
                        level = LEVELS[next], tried[i] = next;
                along = fmaf(level, targets[i], along), squares = fmaf(level, level, squares);
            }
            const float agreement = warp_sum(along) / sqrtf(warp_sum(squares));
            if (agreement <= best) continue;
            best = agreement;
            UNROLL for (int i = 0; i < PER_LANE; ++i) indices[i] = tried[i];
        }
    }

    static DEVICE void encode(const u16 *tokens, const u16 *mean, int skip, int token, u8 *header,
                              u8 *strip, u8 *scratch) {
        for (int block = 0; block < HEAD_DIM; block += BLOCK) {
            float targets[PER_LANE], energy = 0.0f, offset = 0.0f;
            UNROLL for (int i = 0; i < PER_LANE; ++i) {
                const int channel = block + 32 * i + lane_id();
                if (token == 0) write(header + channel_at(channel), mean[channel]);
                targets[i] = token < skip ? 0.0f
                                          : from_half(tokens[token * HEAD_DIM + channel]) -
                                                from_half(mean[channel]);
                energy = fmaf(targets[i], targets[i], energy);
                offset = fmaxf(offset, fabsf(from_half(mean[channel])));
            }
            energy = warp_sum(energy);
            UNROLL for (int i = 0; i < PER_LANE; ++i)
                targets[i] *= DEVIATION / fmaxf(sqrtf(energy / BLOCK), 1e-20f);

            u32 symbols[PER_LANE], indices[PER_LANE];
            if constexpr (TRELLIS) {
                UNROLL for (int i = 0; i < PER_LANE; i += 2) {
                    const u32 start = reinterpret_cast<Search *>(scratch)->run(
                        targets + i, symbols + i, indices + i);
                    if (lane_id() == 0)
                        strip[start_at(token, block + 32 * i)] = __brev(start) >> 24;
                }
            } else {
                round_block(targets, indices);
            }
            float squares = 0.0f, peak = 0.0f;
            UNROLL for (int i = 0; i < PER_LANE; ++i) {
                const float level = LEVELS[indices[i]];
                squares = fmaf(level, level, squares), peak = fmaxf(peak, fabsf(level));
                const u32 code = (TRELLIS ? symbols : indices)[i];
                UNROLL for (int word = 0; word < BITS; ++word) {
                    const u32 all = __reduce_or_sync(WARP, placed(code, word));
                    if (lane_id() == 0) write(strip + word_at(token, block + 32 * i, word), all);
                }
            }
            // The scale keeps the block's length, unless a value would then overflow float16.
            const float most = 0.999f * (HALF_MAX - warp_max(offset)) / warp_max(peak);
            const float scale = fminf(sqrtf(energy) / sqrtf(warp_sum(squares)), most);
            if (lane_id() == 0) write(strip + scale_at(token, block), to_half(scale));
        }
    }
};
