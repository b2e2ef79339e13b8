// The two codecs' fragments, and what they may use. docs/metal.md describes a fragment.

#include "cache.h"
#include "page_mean.h"

// Codes of 2, 3, 4, 5 or 8 bits, eight at a time. An even number of low bits come first, for the
// whole page. The odd top bit, if any, follows in a plane of its own, so no load is unaligned.
#define PAGE_OCTETS (PAGE_TOKENS * HEAD_DIM / 8)

inline void read_codes(device const uchar* codes, uint bits, uint octet, thread uint* out) {
    uint low = bits & ~1u;
    uint2 words = uint2(0u);
    if (low == 2) words.x = ((device const ushort*)codes)[octet];
    if (low == 4) words.x = ((device const uint*)codes)[octet];
    if (low == 8) words = ((device const uint2*)codes)[octet];
    uint tops = bits == low ? 0u : uint(codes[PAGE_OCTETS * low + octet]);
    UNROLL for (uint i = 0; i < 8; i++) {
        uint word = i * low < 32 ? words.x : words.y;
        out[i] = ((word >> (i * low % 32)) & ((1u << low) - 1u)) | (((tops >> i) & 1u) << low);
    }
}

inline void write_codes(device uchar* codes, uint bits, uint octet, thread const uint* given) {
    uint low = bits & ~1u;
    uint first = 0, second = 0, tops = 0;
    UNROLL for (uint i = 0; i < 8; i++) {
        uint field = (given[i] & ((1u << low) - 1u)) << (i * low % 32);
        first |= i * low < 32 ? field : 0u;
        second |= i * low < 32 ? 0u : field;
        tops |= (given[i] >> low) << i;
    }
    if (low == 2) ((device ushort*)codes)[octet] = ushort(first);
    if (low == 4) ((device uint*)codes)[octet] = first;
    if (low == 8) ((device uint2*)codes)[octet] = uint2(first, second);
    if (bits != low) codes[PAGE_OCTETS * low + octet] = uchar(tops);
}

// The index of the nearest of 2^bits ascending levels.
inline uint nearest_level(constant float* levels, uint bits, float x) {
    uint code = 0;
    for (uint stride = 1u << (bits - 1); stride > 0; stride /= 2) {
        if (2.0f * x > levels[code + stride - 1] + levels[code + stride]) code += stride;
    }
    return code;
}

// A page may begin with its mean, as HEAD_DIM halves. Each token's thread stores a share of it.
inline void write_mean(device uchar* page, threadgroup const float* mean, uint token) {
    for (uint c = token; c < HEAD_DIM; c += PAGE_TOKENS) ((device half*)page)[c] = half(mean[c]);
}

inline float4 read_mean(device const uchar* page, uint channel) {
    return float4(((device const half4*)page)[channel / 4]);
}

namespace key_codec {
#include "key_fragment"
#include "fragment_end.h"
}

namespace value_codec {
#include "value_fragment"
#include "fragment_end.h"
}
