// The CPU kernels of the turbo types. bee_core/builtin/cpu/codec_abi.py gives their duties.
//
// Each instruction set's file defines a few vector operations and includes kernels.h, which
// writes every kernel in terms of them.
#pragma once

#include <stdint.h>

enum {
    TOKENS = 128,  // In a page.
    RUN = 64,      // Channels that the kernels handle at a time. A block is one run or two.
    MAX_BLOCK = 128,
    MAX_HEAD = 512,
    MAX_LEVELS = 16,
    MAX_GAINS = 8,
};

// Every kernel's context.
typedef struct {
    int bits;
    int has_trellis;
    int block;
    int gain_count;
    float gains[MAX_GAINS];
    float deviation;
    int8_t levels[MAX_LEVELS];  // Ascending, symmetric, within +-63.
} turbo_codebook;

// One run of a query, ready for `score`.
typedef struct {
    float exact[RUN];         // Meets the page's mean, which may dwarf the rest of a key.
    uint32_t quads[RUN / 4];  // Signed bytes within +-63, in the order of a key tile.
    float step;
    int32_t sum;  // Of those bytes.
} turbo_query;

typedef struct {
    void (*encode_keys)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*encode_values)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*decode_keys)(const void *, int, const uint8_t *, float *);
    void (*decode_values)(const void *, int, const uint8_t *, float *);
    void (*prepare)(const void *, int, const float *, void *);
    void (*score)(const void *, int, const uint8_t *, const uint8_t *, const void *, int, float *);
    void (*accumulate)(const void *, int, const uint8_t *, const uint8_t *, const float *, int,
                       float *);
} turbo_kernels;

// A table for another architecture than the build's holds null pointers.
extern const turbo_kernels turbo_avx512, turbo_avx2, turbo_neon, turbo_portable;
