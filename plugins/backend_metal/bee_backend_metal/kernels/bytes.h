// Reading packed bytes. A uint4 here holds 16 bytes, and byte j of word i belongs to value 4i + j.

inline float half_at(device const uchar* at) {
    return float(*(device const half*)at);
}

inline uint short_at(device const uchar* at) {
    return uint(*(device const ushort*)at);
}

// Most GGUF blocks are aligned to two bytes only, so these read in pairs of bytes.
inline uint word_at(device const uchar* at) {
    return short_at(at) | (short_at(at + 2) << 16);
}

inline uint4 words_at(device const uchar* at) {
    device const packed_ushort4* pairs = (device const packed_ushort4*)at;
    uint2 first = as_type<uint2>(ushort4(pairs[0]));
    uint2 second = as_type<uint2>(ushort4(pairs[1]));
    return uint4(first.x, first.y, second.x, second.y);
}

inline uint4 aligned_words_at(device const uchar* at) {
    return *(device const uint4*)at;
}

// From each byte, `width` bits starting at bit `from`.
inline uint4 byte_fields(uint4 words, uint from, uint width) {
    return (words >> uint4(from)) & uint4(0x01010101u * ((1u << width) - 1u));
}

// The low 16 bits, one to a byte.
inline uint4 spread_bits(uint bits) {
    uint4 nibbles = (uint4(bits) >> uint4(0u, 4u, 8u, 12u)) & uint4(15u);
    return (nibbles * uint4(0x00204081u)) & uint4(0x01010101u);
}

// Each byte where it stands, which saves a shift for each. Times BYTE_PLACES, they are the bytes.
#define BYTE_PLACES float4(1.0f, 1.0f / 256.0f, 1.0f / 65536.0f, 1.0f / 16777216.0f)

inline float4 bytes_in_place(uint word) {
    return float4(uint4(word) & uint4(0xffu, 0xff00u, 0xff0000u, 0xff000000u));
}
