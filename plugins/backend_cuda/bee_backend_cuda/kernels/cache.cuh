// One cache group, whose layers have KV_HEADS heads of HEAD_DIM channels.
//
// Window  float16 [slot][layer][side][head][ring + SINK_TOKENS][channel]. Position p is at
//         p % ring, and the sinks have a second, lasting copy at the end. A draft is stored at
//         `start` plus its row number until `keep_path` moves it. Every value is finite.
// Pages   [layer][page id][head], each the keys' bytes and then the values'. A codec's bytes are
//         a header, and then a strip for every STRIP_TOKENS tokens.
#pragma once

#include "tables.cuh"

constexpr int PAGE_TOKENS = 128, STRIP_TOKENS = 32, SINK_TOKENS = 4;

enum Side { KEYS, VALUES };

struct Window {
    u16 *data;
    int layers;
    int ring;  // A multiple of PAGE_TOKENS, so no page wraps around.

    DEVICE u16 *head(int slot, int layer, int side, int head) const {
        return data + (((u64(slot) * layers + layer) * 2 + side) * KV_HEADS + head) *
                          (ring + SINK_TOKENS) * HEAD_DIM;
    }

    DEVICE void store(u16 *head, int position, int channel, u16 value) const {
        head[u64(position % ring) * HEAD_DIM + channel] = value;
        if (position < SINK_TOKENS) head[u64(ring + position) * HEAD_DIM + channel] = value;
    }
};

struct Pages {
    u8 *data;
    int count;
    int key_bytes, value_bytes;

    DEVICE u8 *page(int layer, int id, int side, int head) const {
        return data + ((u64(layer) * count + id) * KV_HEADS + head) * (key_bytes + value_bytes) +
               (side == VALUES ? key_bytes : 0);
    }
};

// What one split of the keys found for one query: the largest score, in powers of two, and the
// sum of the weights below it. A sum of 0 means that the split saw no key.
struct __align__(8) Softmax {
    float largest, sum;
};

constexpr float NO_SCORE = -1e30f;  // Finite, so that the difference of two is 0.

struct Partials {
    Softmax *softmax;  // [row][head][split]
    float *values;     // [row][head][split][channel]
    int splits;
    int first_row;  // Of the batch: rows count from this one.
};
