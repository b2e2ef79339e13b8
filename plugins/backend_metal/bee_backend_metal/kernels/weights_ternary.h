// The ternary types: blocks of 128 values, each scale * (code - 1).

#if defined(TYPE_PQ2_0)
#define HAS_OFFSET true
#define PLACES float4(1.0f, 0.25f, 0.0625f, 0.015625f)
// A scale, then two bits for each value.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uchar* block = block_of(row, piece);
    uint bits = word_at(block + 2 + piece % 8 * 4);
    UNROLL for (uint i = 0; i < 4; i++) {
        w[i] = float4(uint4(bits >> (8 * i)) & uint4(0x03u, 0x0cu, 0x30u, 0xc0u));
    }
    return float2(half_at(block), -half_at(block));
}

#elif defined(TYPE_PTQ1_0)
#define HAS_OFFSET true
#define PLACES float4(1.0f / 256.0f, 1.0f / 256.0f, 1.0f / 16777216.0f, 1.0f / 16777216.0f)

// A byte is a fraction of 256, and its codes are that fraction's digits in base 3. This gives
// digit n of each byte of a word, for `power` = 3^n. Two bytes share each multiplication.
inline float4 ternary_digits(uint word, uint power) {
    uint even = (((word & 0x00ff00ffu) * power) & 0x00ff00ffu) * 3u;
    uint odd = ((((word >> 8) & 0x00ff00ffu) * power) & 0x00ff00ffu) * 3u;
    return float4(uint4(even, odd, even, odd) & uint4(0x300u, 0x300u, 0x3000000u, 0x3000000u));
}

inline uint power_of_three(uint n) {
    return n == 4 ? 81u : (0x1b090301u >> (n % 4 * 8)) & 255u;
}

// 16 bytes of five digits; 8 more of five; 2 of four; a scale. Each group lists its bytes' first
// digits, then their second ones, and so on.
inline float2 decode(device const uchar* row, uint piece, Table table, thread float4* w) {
    device const uint* words = (device const uint*)block_of(row, piece);
    uint part = piece % 8, last = words[6];
    bool is_wide = part < 5;
    uint power = power_of_three(is_wide ? part : 2 * (part - 5));
    // The last two bytes, and then the same with their first digits gone.
    uint tail = (last & 0xffffu) | (((last * 3u) & 0xffu) << 16) | (((last >> 8) * 3u) << 24);
    UNROLL for (uint i = 0; i < 4; i++) {
        uint word = words[is_wide ? i : 4 + i % 2];
        uint own_power = is_wide || i < 2 ? power : 3u * power;
        bool is_tail = part == 7 && i >= 2;
        w[i] = ternary_digits(is_tail ? tail : word, is_tail ? (i == 2 ? 1u : 9u) : own_power);
    }
    float2 halves = float2(as_type<half2>(last));
    return float2(halves.y, -halves.y);
}
#endif
