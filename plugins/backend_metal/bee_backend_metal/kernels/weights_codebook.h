// The types whose codes are indices: of 16 levels, or of a grid of points with 4 or 8 coordinates.

#if defined(TYPE_IQ4_NL) || defined(TYPE_IQ4_XS) || defined(TYPE_MXFP4)
// The table holds the levels as floats.
inline void look_up(uint4 bytes, uint piece, Table table, thread float4* w) {
    uint4 codes = byte_fields(bytes, piece % 2 * 4, 4);
    UNROLL for (int i = 0; i < 4; i++) {
        uchar4 at = as_type<uchar4>(uint(codes[i]));
        w[i] = as_type<float4>(uint4(table[at.x], table[at.y], table[at.z], table[at.w]));
    }
}

#elif defined(CODEBOOK)
#define PLACES BYTE_PLACES

// A word of the grid holds four coordinates. Each is negated if its bit of `signs` says so.
inline float4 signed_word(uint word, uint signs) {
    uint4 flips = (uint4(signs) << uint4(31u, 30u, 29u, 28u)) & uint4(0x80000000u);
    return as_type<float4>(as_type<uint4>(bytes_in_place(word)) ^ flips);
}

inline void signed_point(uint index, uint signs, Table table, thread float4* w) {
    w[0] = signed_word(table[2 * index], signs);
    w[1] = signed_word(table[2 * index + 1], signs >> 4);
}

// Seven signs, and an eighth that makes the number of negative ones even.
inline uint complete_signs(uint bits) {
    uint seven = bits & 127u;
    return seven | ((popcount(seven) & 1u) << 7);
}

inline float odd_factor(uint nibble) {
    return float(2 * (nibble & 15u) + 1);
}
#endif

#if defined(TYPE_IQ4_NL)
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    look_up(words_at(block + 2), piece, table, w);
    return float2(half_at(block), 0.0f);
}

#elif defined(TYPE_IQ4_XS)
// A scale; the top two bits of 8 factors; their nibbles; 16 bytes for each run of 32 values.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint run = piece % 16 / 2;
    uint low = (word_at(block + 4) >> (4 * run)) & 15u;
    uint top = (short_at(block + 2) >> (2 * run)) & 3u;
    float scale = half_at(block) * (float(low | (top << 4)) - 32.0f);
    look_up(words_at(block + 8 + 16 * run), piece, table, w);
    return float2(scale, 0.0f);
}

#elif defined(TYPE_MXFP4)
// An exponent e, then the nibbles, unaligned. The levels are doubled: the scale is 2^(e - 128).
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    device const packed_uchar4* nibbles = (device const packed_uchar4*)(block + 1);
    uint4 bytes = uint4(0u);
    UNROLL for (int i = 0; i < 4; i++) bytes[i] = as_type<uint>(uchar4(nibbles[i]));
    uint exponent = block[0];
    look_up(bytes, piece, table, w);
    return float2(as_type<float>((max(exponent, 1u) - 1u) << 23), 0.0f);
}

#elif defined(TYPE_IQ3_XXS)
// A scale; 64 indices; for each run of 32 values, a word of 4 x 7 signs and a factor.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    uint indices = word_at(block + 2 + 4 * part);
    uint rest = word_at(block + 66 + part / 2 * 4);
    float scale = half_at(block) * odd_factor(rest >> 28) * 0.25f;
    UNROLL for (uint i = 0; i < 4; i++) {
        uint signs = complete_signs(rest >> (part % 2 * 14 + i / 2 * 7)) >> (i % 2 * 4);
        w[i] = signed_word(table[(indices >> (8 * i)) & 255u], signs);
    }
    return float2(scale, 0.0f);
}

#elif defined(TYPE_IQ3_S)
// A scale; 64 indices; 8 bytes of their ninth bits; 32 of signs; 4 of factors.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    uint indices = word_at(block + 2 + 4 * part);
    uint ninths = uint(block[66 + part / 2]) >> (part % 2 * 4);
    uint signs = short_at(block + 74 + 2 * part);
    float scale = half_at(block) * odd_factor(word_at(block + 106) >> (part / 2 * 4));
    UNROLL for (uint i = 0; i < 4; i++) {
        uint index = ((indices >> (8 * i)) & 255u) | (((ninths >> i) & 1u) << 8);
        w[i] = signed_word(table[index], signs >> (4 * i));
    }
    return float2(scale, 0.0f);
}

#elif defined(TYPE_IQ2_XXS)
// A scale; for each run of 32 values, 4 indices and a word of 4 x 7 signs and a factor.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    device const uchar* run = block + 2 + piece % 16 / 2 * 8;
    uint rest = word_at(run + 4);
    float scale = half_at(block) * odd_factor(rest >> 28) * 0.125f;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint point = piece % 2 * 2 + i;
        signed_point(run[point], complete_signs(rest >> (7 * point)), table, w + 2 * i);
    }
    return float2(scale, 0.0f);
}

#elif defined(TYPE_IQ2_XS)
// A scale; 32 points of a 9-bit index and 7 signs; 8 bytes of factors.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    float factor = odd_factor(uint(block[66 + part / 2]) >> (part % 2 * 4));
    float scale = half_at(block) * factor * 0.125f;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint point = short_at(block + 2 + 4 * part + 2 * i);
        signed_point(point & 511u, complete_signs(point >> 9), table, w + 2 * i);
    }
    return float2(scale, 0.0f);
}

#elif defined(TYPE_IQ2_S)
// A scale; 32 indices; 32 bytes of signs; 8 of the indices' top two bits; 8 of factors.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint part = piece % 16;
    uint tops = uint(block[66 + part / 2]) >> (part % 2 * 4);
    float factor = odd_factor(uint(block[74 + part / 2]) >> (part % 2 * 4));
    float scale = half_at(block) * factor * 0.125f;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint index = uint(block[2 + 2 * part + i]) | (((tops >> (2 * i)) & 3u) << 8);
        signed_point(index, block[34 + 2 * part + i], table, w + 2 * i);
    }
    return float2(scale, 0.0f);
}
#endif
