// f32 and bf16 pages, as floats.py lays them out. The backend multiplies what they decode.
#pragma once

static void encode_f32(const void *unused, int head_dim, const uint16_t *values, int skip,
                       uint8_t *page) {
    for (int i = 0; i < TOKENS * head_dim; i += LANES) {
        AT(floats, page + 4 * i) = load_halves(values + i);
    }
}

static void decode_f32(const void *unused, int head_dim, const uint8_t *page, float *values) {
    memcpy(values, page, sizeof(float) * TOKENS * head_dim);
}

static void encode_bf16(const void *unused, int head_dim, const uint16_t *values, int skip,
                        uint8_t *page) {
    for (int i = 0; i < TOKENS * head_dim; i += LANES) {
        ints bits = (ints)load_halves(values + i);
        ints nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        for (int lane = 0; lane < LANES; lane++) ((uint16_t *)page)[i + lane] = nearest_even[lane];
    }
}

static void decode_bf16(const void *unused, int head_dim, const uint8_t *page, float *values) {
    for (int i = 0; i < TOKENS * head_dim; i++) {
        AT(uint32_t, values + i) = (uint32_t)((const uint16_t *)page)[i] << 16;
    }
}
