// The CPU kernels of the built-in cache types. builtin/cpu/codec_abi.py gives their duties.
#pragma once

#include <stdint.h>

enum { TOKENS = 128, BLOCK = 32, MAX_HEAD = 512 };

// The context of the block types' kernels. A code stands for levels[code].
typedef struct {
    int bits;  // 4, 5 or 8.
    int has_minimum;
    int is_uneven;  // Only with 4 bits. Otherwise levels are consecutive.
    int8_t levels[256];
} block_type;

typedef struct {
    void (*encode_keys)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*encode_values)(const void *, int, const uint16_t *, int, uint8_t *);
    void (*decode_keys)(const void *, int, const uint8_t *, float *);
    void (*decode_values)(const void *, int, const uint8_t *, float *);
    void (*score)(const void *, int, const uint8_t *, const uint8_t *, const void *, int, float *);
    void (*accumulate)(const void *, int, const uint8_t *, const uint8_t *, const float *, int,
                       float *);
} codec_kernels;

// The tables of one instruction set. For another architecture than the build's they are null.
typedef struct {
    codec_kernels blocks, f32, bf16;
} codec_tables;

extern const codec_tables bee_codecs_avx2, bee_codecs_neon, bee_codecs_portable;
