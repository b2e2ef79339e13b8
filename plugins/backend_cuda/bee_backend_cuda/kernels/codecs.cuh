// The two codec fragments, each in a namespace of its own. docs/cuda.md describes a fragment.
#pragma once

#include "cache.cuh"
#include "codes.cuh"

// Two orders that keep a warp's reads on distinct banks, whether its lanes decode 32 tokens, or
// four runs of 32 channels of eight tokens.

// Where a strip has one of the WORDS words of 32 channels of a token, in bytes.
template <int WORDS>
DEVICE int code_word_at(u32 token, u32 channel, int word) {
    const u32 run = channel / 32;
    return 4 * ((run * WORDS + word) * STRIP_TOKENS + (token ^ run * 8) % STRIP_TOKENS);
}

// Where a vector of a float16 for each channel has one, in bytes.
DEVICE int channel_at(u32 channel) {
    return 2 * (channel % 32 / 8 * (HEAD_DIM / 4) + channel / 32 * 8 + channel % 8);
}

// 32 channels of such a vector.
DEVICE void read_channels(const u8 *vector, u32 first, Pair (&out)[16]) {
    UNROLL for (int i = 0; i < 16; i += 4) {
        const uint4 four = read<uint4>(vector + first / 32 * 16 + channel_at(2 * i));
        out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
    }
}

namespace keys {
#include "key_fragment.cuh"
}

namespace values {
#include "value_fragment.cuh"
}
