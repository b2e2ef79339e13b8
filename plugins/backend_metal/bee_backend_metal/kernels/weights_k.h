// The K types: blocks of 256 values, with a small integer factor for every 16 or 32 of them.
// `part` is the piece's place in its block. Runs of 32 values share the bytes of a bit plane.

#if defined(TYPE_Q2_K) || defined(TYPE_Q3_K) || defined(TYPE_Q4_K) || defined(TYPE_Q5_K) || \
    defined(TYPE_Q6_K)
#define HAS_OFFSET true
#define PLACES BYTE_PLACES
#endif

#if defined(TYPE_Q2_K) || defined(TYPE_Q3_K)
inline uint4 two_bit_codes(device const uchar* plane, uint part) {
    return byte_fields(words_at(plane + part / 8 * 32 + part % 2 * 16), part / 2 % 4 * 2, 2);
}
#endif

#if defined(TYPE_Q2_K)
// 16 bytes of a factor and a minimum each; 64 of codes; the two scales.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    uint factors = block[part];
    float scale = half_at(block + 80) * float(factors & 15u);
    float offset = -half_at(block + 82) * float(factors >> 4);
    spread_codes(two_bit_codes(block + 16, part), w);
    return float2(scale, offset);
}

#elif defined(TYPE_Q3_K)
// 32 bytes of third bits; 64 of low bits; 8 of the factors' nibbles and 4 of their tops; a scale.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    uint4 third = byte_fields(words_at(block + part % 2 * 16), part / 2, 1);
    uint low = (uint(block[96 + part % 8]) >> (part / 8 * 4)) & 15u;
    uint top = (uint(block[104 + part % 4]) >> (part / 4 * 2)) & 3u;
    float scale = half_at(block + 108) * (float(low | (top << 4)) - 32.0f);
    spread_codes(two_bit_codes(block + 32, part) | (third << uint4(2u)), w);
    return float2(scale, -4.0f * scale);
}

#elif defined(TYPE_Q4_K) || defined(TYPE_Q5_K)
// Of eight 6-bit numbers, the first four are the low bits of the bytes of `first`. The others
// have a nibble in `rest`, and their top two bits above the first four.
inline float six_bit_number(uint first, uint rest, uint run) {
    uint later = (rest & 0x0f0f0f0fu) | ((first >> 2) & 0x30303030u);
    return float(((run < 4 ? first : later) >> (run % 4 * 8)) & 63u);
}

// Two scales; 12 bytes of factors and minima; 32 of fifth bits (Q5_K); 128 of nibbles.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint run = piece % 16 / 2;
    uint4 header = aligned_words_at(block);
    device const uchar* nibbles = block + BLOCK_BYTES - 128 + run / 2 * 32 + piece % 2 * 16;
    uint4 codes = byte_fields(aligned_words_at(nibbles), run % 2 * 4, 4);
#if defined(TYPE_Q5_K)
    codes |= byte_fields(aligned_words_at(block + 16 + piece % 2 * 16), run, 1) << uint4(4u);
#endif
    float2 scales = float2(as_type<half2>(uint(header.x)));
    float scale = scales.x * six_bit_number(header.y, header.w, run);
    float offset = -scales.y * six_bit_number(header.z, header.w >> 4, run);
    spread_codes(codes, w);
    return float2(scale, offset);
}

#elif defined(TYPE_Q6_K)
// 128 bytes of nibbles; 64 of top bits; 16 signed factors; a scale.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    uint4 low = byte_fields(words_at(block + part / 8 * 64 + part % 4 * 16), part / 4 % 2 * 4, 4);
    uint4 top = words_at(block + 128 + part / 8 * 32 + part % 2 * 16);
    float scale = half_at(block + 208) * float(((device const char*)block)[192 + part]);
    uint4 codes = low | (byte_fields(top, part / 2 % 4 * 2, 2) << uint4(4u));
    spread_codes(codes, w);
    return float2(scale, -32.0f * scale);
}
#endif
