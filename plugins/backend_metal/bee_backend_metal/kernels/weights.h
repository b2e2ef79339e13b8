// GGUF weights, read as the file stores them.
//
// Each type defines decode(row, piece, w): the 16 weights of a matrix row from column 16 * piece
// on, as four float4. One type is compiled at a time, chosen by TYPE_<name>. The host supplies
// BLOCK_VALUES, BLOCK_BYTES and, where the type has one, CODEBOOK.
//
// Caller  Aligns the matrix to 16 bytes.
// Error   At most one float rounding.

#include "bytes.h"

#define PIECE 16

inline device const uchar* block_of(device const uchar* row, uint piece) {
    return row + piece * PIECE / BLOCK_VALUES * BLOCK_BYTES;
}

// scale * code + offset, for 16 codes of a byte each.
inline void scale_codes(uint4 codes, float scale, float offset, thread float4* w) {
    UNROLL for (int i = 0; i < 4; i++) {
        w[i] = fma(byte_values(codes[i]), float4(scale), float4(offset));
    }
}

#include "weights_small.h"
#include "weights_k.h"
#include "weights_codebook.h"
