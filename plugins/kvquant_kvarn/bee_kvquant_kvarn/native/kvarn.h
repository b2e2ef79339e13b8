// KVarN's CPU kernels, with the signatures of codec_abi.py. The context is the bits, as an int32.
#pragma once

#include <stdint.h>

enum { TOKENS = 128, LARGEST_HEAD = 512 };

typedef struct {
    void (*encode_keys)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*encode_values)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*decode_keys)(const void *, int, const uint8_t *, float *);
    void (*decode_values)(const void *, int, const uint8_t *, float *);
    void (*score)(const void *, int, const uint8_t *, const uint8_t *, const void *, int, float *);
    void (*accumulate)(const void *, int, const uint8_t *, const uint8_t *, const float *, int,
                       float *);
} kvarn_kernels;

// Those of another architecture than the build's are all NULL.
extern const kvarn_kernels kvarn_avx512, kvarn_avx2, kvarn_neon, kvarn_portable;
