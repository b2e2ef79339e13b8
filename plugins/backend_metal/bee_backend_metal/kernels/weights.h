// GGUF weights, read as the file stores them.
//
// Each type defines decode(row, piece, table, codes) for the 16 weights of a matrix row from column
// 16 * piece on. It writes their codes as four float4, and returns a scale and an offset: a weight
// is scale * code * PLACES + offset. A type may define PLACES, four powers of two, and defines
// HAS_OFFSET if it has one. One type is compiled at a time, chosen by TYPE_<name>. The host
// supplies BLOCK_VALUES, BLOCK_BYTES and, where the type has one, CODEBOOK and its ENTRIES.
//
// Table   A codebook is read from threadgroup memory, because `constant` memory serves lanes that
//         read different addresses one at a time.
// Caller  Aligns the matrix to 16 bytes, and calls stage_table from every thread first.
// Error   At most one float rounding.

#include "bytes.h"

#define PIECE 16
// A lane takes this many neighbouring pieces, which share the unpacking of a block's scales.
#define RUN (BLOCK_VALUES > PIECE ? 2 : 1)
#define MATMUL_THREADS 128

#if defined(CODEBOOK)
constant uint CODEBOOK_WORDS[ENTRIES] = {CODEBOOK};

inline void stage_table(threadgroup uint* table, uint index) {
    for (uint i = index; i < ENTRIES; i += MATMUL_THREADS) table[i] = CODEBOOK_WORDS[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
}
#else
#define ENTRIES 1

inline void stage_table(threadgroup uint* table, uint index) {}
#endif

typedef threadgroup const uint* Table;

inline device const uchar* block_of(device const uchar* row, uint piece) {
    return row + piece / ((BLOCK_VALUES + PIECE - 1) / PIECE) * BLOCK_BYTES;
}

// For 16 codes of a byte each.
inline void spread_codes(uint4 bytes, thread float4* codes) {
    UNROLL for (int i = 0; i < 4; i++) codes[i] = bytes_in_place(bytes[i]);
}

#include "weights_small.h"
#include "weights_k.h"
#include "weights_codebook.h"
#include "weights_ternary.h"

#if !defined(HAS_OFFSET)
#define HAS_OFFSET false
#endif
#if !defined(PLACES)
#define PLACES float4(1.0f)
#endif

// The weights themselves.
inline void expand(device const uchar* row, uint piece, Table table, thread float4* w) {
    float2 factors = decode(row, piece, table, w);
    float4 scales = PLACES * factors.x;
    UNROLL for (int i = 0; i < 4; i++) {
        w[i] = HAS_OFFSET ? fma(w[i], scales, float4(factors.y)) : w[i] * scales;
    }
}
