// The running softmax of 16 queries, and their weighted sums of values.
//
// Lanes   Lane 4g + t serves queries g (half 0) and g + 8 (half 1).
// Slices  With few queries, SLICES warps share the 16. Each scores a slice of the keys, they swap
//         scores, and each then sums a slice of the channels. The arithmetic stays the same.
// Bits    A key that a query may not see weighs exactly 0, and a tile of such keys changes nothing.
#pragma once

#include "attention_tiles.cuh"

constexpr int KEY_EIGHTS = TILE / 8, OWN_KEY_EIGHTS = KEY_EIGHTS / SLICES;
constexpr int OWN_CHANNEL_EIGHTS = CHANNELS / 8 / SLICES;
constexpr bool HOLDS_QUERIES =
    (SLICES == 4 && CHANNELS <= 256) || (QUERY_BLOCKS == 8 && CHANNELS <= 128);  // In registers.

struct Sums {
    int block, slice;  // Which 16 queries, and which share of their work.
    int count;         // How many of the 16 exist.
    Range visible[2];
    float largest[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    const u16 *query;
    uint4 held[CHANNELS / 16];
    float2 scores[2][KEY_EIGHTS];
    float out[OWN_CHANNEL_EIGHTS][4] = {};

    DEVICE float2 &swapped(int half, int eight) const {
        __shared__ float2 swap[SLICES > 1 ? QUERY_BLOCKS * 2 * KEY_EIGHTS * 32 : 1];
        return swap[((block * 2 + half) * KEY_EIGHTS + eight) * 32 + lane_id()];
    }

    DEVICE void begin(const Line *queries) {
        query = queries[16 * block + min(lane_id() % 16, count - 1)] + lane_id() / 16 * 8;
        if (HOLDS_QUERIES)
            UNROLL for (int c = 0; c < CHANNELS; c += 16) held[c / 16] = load_matrices(query + c);
    }

    DEVICE uint4 query_channels(int c) const {
        return HOLDS_QUERIES ? held[c / 16] : load_matrices(query + c);
    }

    DEVICE void score(const Line *keys) {
        const int lane = lane_id();
        const Line *key = keys + 8 * OWN_KEY_EIGHTS * slice + lane % 8;
        float own[OWN_KEY_EIGHTS][4] = {};
        UNROLL for (int c = 0; c < CHANNELS; c += 32) {
            const uint4 q = query_channels(c), r = query_channels(c + 16);
            UNROLL for (int n = 0; n < OWN_KEY_EIGHTS; ++n) {
                const uint4 k = load_matrices(&key[8 * n][c + lane / 8 * 8]);
                mma(own[n], q.x, q.y, q.z, q.w, k.x, k.y);
                mma(own[n], r.x, r.y, r.z, r.w, k.z, k.w);
            }
        }
        UNROLL for (int half = 0; half < 2; ++half)
            UNROLL for (int n = 0; n < OWN_KEY_EIGHTS; ++n) {
                const float2 two = make_float2(own[n][2 * half], own[n][2 * half + 1]);
                if (SLICES == 1) scores[half][n] = two;
                if (SLICES > 1 && count > 8 * half) swapped(half, OWN_KEY_EIGHTS * slice + n) = two;
            }
    }

    // After a barrier: turn the scores into weights, and add the values.
    DEVICE void gather(const Line *values, int first_key, float scale) {
        Pair upper[KEY_EIGHTS], lower[KEY_EIGHTS] = {};
        weigh(0, first_key, scale, upper);
        if (SLICES == 1 || count > 8) weigh(1, first_key, scale, lower);
        const int lane = lane_id(), channel = 8 * OWN_CHANNEL_EIGHTS * slice + lane / 16 * 8;
        UNROLL for (int k = 0; k < KEY_EIGHTS; k += 2)
            UNROLL for (int n = 0; n < OWN_CHANNEL_EIGHTS; n += 2) {
                const uint4 v =
                    load_matrices_transposed(&values[8 * k + lane % 16][channel + 8 * n]);
                mma(out[n], upper[k], lower[k], upper[k + 1], lower[k + 1], v.x, v.y);
                mma(out[n + 1], upper[k], lower[k], upper[k + 1], lower[k + 1], v.z, v.w);
            }
    }

    DEVICE void weigh(int half, int first_key, float scale, Pair (&weights)[KEY_EIGHTS]) {
        if (SLICES > 1)
            UNROLL for (int n = 0; n < KEY_EIGHTS; ++n) scores[half][n] = swapped(half, n);
        const auto at = [&](int i) -> float & {
            return i % 2 ? scores[half][i / 2].y : scores[half][i / 2].x;
        };
        const int first = visible[half].first - first_key, stop = visible[half].stop - first_key;
        if (__ballot_sync(WARP, first > 0 || stop < TILE))
            UNROLL for (int i = 0; i < 2 * KEY_EIGHTS; ++i) {
                const int key = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
                if (key < first || key >= stop) at(i) = -infinity();
            }
        float top = at(0);
        UNROLL for (int i = 1; i < 2 * KEY_EIGHTS; ++i) top = fmaxf(top, at(i));
        top = fmaxf(top, __shfl_xor_sync(WARP, top, 1));
        top = fmaxf(largest[half], scale * fmaxf(top, __shfl_xor_sync(WARP, top, 2)));
        if (__ballot_sync(WARP, top > largest[half])) {
            const float fade = fast_exp2(largest[half] - top);
            largest[half] = top, total[half] *= fade;
            UNROLL for (int n = 0; n < OWN_CHANNEL_EIGHTS; ++n)
                out[n][2 * half] *= fade, out[n][2 * half + 1] *= fade;
        }
        UNROLL for (int n = 0; n < KEY_EIGHTS; ++n) {
            const float a = fast_exp2(fmaf(at(2 * n), scale, -top)),
                        b = fast_exp2(fmaf(at(2 * n + 1), scale, -top));
            total[half] += a + b;
            weights[n] = to_pair(a, b);
        }
    }

    // `place` is the query's among the partials.
    DEVICE void store(const Partials &partials, int half, int place) {
        float sum = total[half] + __shfl_xor_sync(WARP, total[half], 1);
        sum += __shfl_xor_sync(WARP, sum, 2);
        if (8 * half + lane_id() / 4 >= count) return;
        if (slice == 0 && lane_id() % 4 == 0) partials.softmax[place] = {largest[half], sum};
        if (sum == 0.0f) return;
        const int channel = 8 * OWN_CHANNEL_EIGHTS * slice + lane_id() % 4 * 2;
        float *target = partials.values + u64(place) * HEAD_DIM + channel;
        UNROLL for (int n = 0; n < OWN_CHANNEL_EIGHTS; ++n)
            if (CHANNELS == HEAD_DIM || channel + 8 * n < HEAD_DIM)
                write(target + 8 * n, make_float2(out[n][2 * half], out[n][2 * half + 1]));
    }
};
