// The f16, f32 and bf16 cache types. Given: BFLOAT.
//
// Every value has been through the float16 window, so all three store float16 [token][channel],
// which attention copies as it is. bf16 first drops the bits that its format lacks.

struct Codec {
    static constexpr bool PLAIN = true;
    static constexpr int HEADER_BYTES = 0, STRIP_BYTES = 2 * STRIP_TOKENS * HEAD_DIM,
                         SCRATCH_BYTES = 0;

    static DEVICE void encode(const u16 *tokens, const u16 *, int, int token, u8 *page, u8 *,
                              u8 *) {
        for (int at = token * HEAD_DIM + lane_id(); at < (token + 1) * HEAD_DIM; at += 32) {
            const u32 bits = __float_as_uint(from_half(tokens[at]));
            const u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
            write<u16>(page + 2 * at, BFLOAT ? to_half(__uint_as_float(rounded)) : tokens[at]);
        }
    }
};
