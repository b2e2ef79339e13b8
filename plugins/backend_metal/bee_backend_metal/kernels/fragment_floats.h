// The cache types f16, bf16 and f32: [token][channel]. The host defines STORED, the type of four
// stored values, IS_BF16 and PLAIN_HALVES.

inline void encode(device const half* values, threadgroup const float* mean, uint token,
                   device uchar* page) {
    for (uint i = 0; i < HEAD_DIM / 4; i++) {
        float4 x = float4(((device const half4*)values)[i]);
#if IS_BF16
        uint4 bits = as_type<uint4>(x);
        uint4 to_nearest_even = uint4(0x7fffu) + ((bits >> uint4(16u)) & uint4(1u));
        STORED stored = ushort4((bits + to_nearest_even) >> uint4(16u));
#else
        STORED stored = STORED(x);
#endif
        ((device STORED*)page)[token * (HEAD_DIM / 4) + i] = stored;
    }
}

inline void decode(device const uchar* page, uint token, uint channel, thread float4* out) {
    UNROLL for (uint i = 0; i < 2; i++) {
        STORED stored = ((device const STORED*)page)[(token * HEAD_DIM + channel) / 4 + i];
#if IS_BF16
        out[i] = as_type<float4>(uint4(stored) << uint4(16u));
#else
        out[i] = float4(stored);
#endif
    }
}

#undef STORED
#undef IS_BF16
