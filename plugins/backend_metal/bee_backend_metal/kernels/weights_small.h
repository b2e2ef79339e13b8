// Floats, and the types with blocks of 32: the first 16 values are the low nibbles of 16 bytes.

#if defined(TYPE_F32)
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    UNROLL for (uint i = 0; i < 4; i++) w[i] = ((device const float4*)row)[4 * piece + i];
    return float2(1.0f, 0.0f);
}

#elif defined(TYPE_F16)
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    UNROLL for (uint i = 0; i < 4; i++) w[i] = float4(((device const half4*)row)[4 * piece + i]);
    return float2(1.0f, 0.0f);
}

#elif defined(TYPE_BF16)
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    UNROLL for (uint i = 0; i < 4; i++) {
        uint4 upper_halves = uint4(((device const ushort4*)row)[4 * piece + i]);
        w[i] = as_type<float4>(upper_halves << uint4(16u));
    }
    return float2(1.0f, 0.0f);
}

#elif defined(TYPE_Q8_0)
// A scale, then 32 signed bytes.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint4 codes = words_at(block + 2 + piece % 2 * 16);
    UNROLL for (int i = 0; i < 4; i++) w[i] = float4(as_type<char4>(uint(codes[i])));
    return float2(half_at(block), 0.0f);
}

#elif defined(TYPE_Q4_0) || defined(TYPE_Q4_1) || defined(TYPE_Q5_0) || defined(TYPE_Q5_1)
#define HAS_OFFSET true
#define PLACES BYTE_PLACES
// A scale; an offset (the _1 types); a word of fifth bits (Q5); the nibbles.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    device const uchar* nibbles = block + BLOCK_BYTES - 16;
    uint4 codes = byte_fields(words_at(nibbles), piece % 2 * 4, 4);
    float scale = half_at(block);
#if defined(TYPE_Q5_0) || defined(TYPE_Q5_1)
    codes |= spread_bits(short_at(nibbles - 4 + piece % 2 * 2)) << uint4(4u);
#endif
    spread_codes(codes, w);
#if defined(TYPE_Q4_0)
    return float2(scale, -8.0f * scale);
#elif defined(TYPE_Q5_0)
    return float2(scale, -16.0f * scale);
#else
    return float2(scale, half_at(block + 2));
#endif
}
#endif
