// The weight kernels for any little-endian CPU, in the compiler's own 16-byte vectors.
#include <string.h>

#include "targets.h"
#include "types.h"

#define LANES 4
#define TILE_INPUTS 2
#define FUSED_INPUTS 0  // Fusing would gain little, and takes most of the time to compile.
#define REGISTERS 16
#define PAIR_SUMS 1
#define SETTLE(vector)
#define TABLES bee_weights_portable
#include "vectors.h"

INLINE int operand_zero(scheme s) { return 0; }

INLINE shorts even_bytes(shorts pairs) { return (shorts)((unsigned_shorts)pairs << 8) >> 8; }
INLINE ints even_shorts(shorts pairs) { return (ints)((words)pairs << 16) >> 16; }

INLINE run_sums dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s) {
    shorts weights = (shorts)codes, four = (shorts)splat(load_int(inputs + 4 * step));
    shorts products = even_bytes(weights) * even_bytes(four) + (weights >> 8) * (four >> 8);
    return partial + products;
}

INLINE ints add_pairs(ints sums, shorts a, shorts b) {
    return sums + even_shorts(a) * even_shorts(b) + ((ints)a >> 16) * ((ints)b >> 16);
}

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

INLINE floats add_neighbours(floats a, floats b) {
    return (floats){a[0], a[2], b[0], b[2]} + (floats){a[1], a[3], b[1], b[3]};
}

INLINE words shuffle(words table, words indices) {
    uint8_t from[VECTOR_BYTES], at[VECTOR_BYTES];
    memcpy(from, &table, sizeof from);
    memcpy(at, &indices, sizeof at);
    ROLLED for (int i = 0; i < VECTOR_BYTES; i++) at[i] = from[at[i]];
    return load_words(at);
}

INLINE words repeat16(const void *source) { return load_words(source); }

INLINE void gather(const codebook *grid, int count, const void *indices, words out[2]) {
    EACH(i, 2) out[i] = gather_by_lane(grid->values, 4, indices, i, count <= 256);
}

INLINE void gather_pairs(const codebook *grid, int count, const void *indices, words out[4]) {
    EACH(i, 4) out[i] = gather_by_lane(grid->values + i % 2 * 4, 8, indices, i / 2, false);
}

INLINE words negate_flagged(words lanes, words flags, uint32_t bits) {
    bytes flagged = (bytes)((bytes)(flags & bits) != 0);
    return (words)(((bytes)lanes ^ flagged) - flagged);
}

INLINE floats low_halves(words lanes) {
    ints magnitude = (ints)lanes & 0x7fff;
    ints bias = (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));  // Infinity stays infinite.
    floats normal = (floats)((magnitude << 13) + bias);
    floats value = choose(magnitude < 0x400, to_floats(magnitude) * 0x1p-24f, normal);
    return (floats)((words)value | (lanes & 0x8000) << 16);
}

INLINE floats load_halves(const void *source) { return low_halves(widen_shorts(source)); }

INLINE void load_transposed(const uint8_t *first_row, size_t stride, words out[4]) {
    EACH(i, 4) {
        const uint8_t *column = first_row + 4 * i;
        out[i] = (words)(ints){load_int(column), load_int(column + stride),
                               load_int(column + 2 * stride), load_int(column + 3 * stride)};
    }
}

#include "kernels.h"
