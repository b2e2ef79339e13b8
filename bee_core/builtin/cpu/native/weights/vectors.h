// Vectors of LANES 32-bit lanes, and the vocabulary that each instruction set supplies for them.
//
// A lane is one output row, and holds four of its columns as bytes. So a decoder reads like scalar
// code for one row, and a product never has to add across lanes.
//
// An instruction set's file defines these, includes this file, defines the functions declared
// below, and then includes kernels.h:
//
//   LANES           32-bit lanes in a vector
//   REGISTERS       vector registers
//   TILE_INPUTS     input rows that an unpacked tile multiplies at once: 2, 4 or 6
//   FUSED_INPUTS    the most input rows for which fused kernels beat unpacking first
//   PAIR_SUMS       1 if `dot` keeps two 16-bit sums in each lane, 0 for one of 32 bits
//   FITTED_INPUTS   optional: 1 if full-byte weights take inputs that its `fit_block` prepares
//   FREE_HALVES     optional: 1 if loading float16 values costs a product next to nothing
//   FUSED_GRIDS     optional: 1 if `gather` is quick enough for IQ2 and IQ3 to gain by fusing
//   STAGED_PREFETCH optional: true if weights are best prefetched into the second-level cache first
//   SETTLE          a statement that makes the compiler finish computing a vector there
//   TABLES          the name of its kernel_tables

typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

#define VECTOR_BYTES (4 * LANES)
#define CACHE_LINE 64

#if PAIR_SUMS
typedef shorts run_sums;
#else
typedef ints run_sums;
#endif

#ifndef FREE_HALVES
#define FREE_HALVES 0
#endif
#ifndef FITTED_INPUTS
#define FITTED_INPUTS 0
#endif
#ifndef FUSED_GRIDS
#define FUSED_GRIDS 0
#endif
#ifndef STAGED_PREFETCH
#define STAGED_PREFETCH 0
#endif

INLINE bool has_full_bytes(scheme s) { return s.peak > 64; }
INLINE bool fits_inputs(scheme s) { return FITTED_INPUTS && has_full_bytes(s); }

// What `dot` takes to mean 0: the scheme's own zero, or another that suits the instruction.
INLINE int operand_zero(scheme s);

// `partial` plus, in each lane, the product of its four codes and inputs[4 * step ...].
INLINE run_sums dot(run_sums partial, words codes, const int8_t *inputs, int step, scheme s);

// `sums` plus, in each lane, the two products of 16-bit halves. Without PAIR_SUMS, every lane of
// `b` is the same.
INLINE ints add_pairs(ints sums, shorts a, shorts b);

// a * b + c.
INLINE floats multiply_add(floats a, floats b, floats c);

// The sum of each two neighbouring lanes: those of `a` in order, then those of `b`.
INLINE floats add_neighbours(floats a, floats b);

// Each byte of `indices`, below 16, replaced by that byte of its own 16 bytes of `table`.
INLINE words shuffle(words table, words indices);

// The 16 bytes at `source`, repeated to fill a vector.
INLINE words repeat16(const void *source);

// Points of a grid of `count`, with four coordinates. Each lane in memory begins with two indices:
// bytes if the count allows, and otherwise 16 bits.
INLINE void gather(const codebook *grid, int count, const void *indices, words out[2]);

// Points with eight coordinates, two words each, by two 16-bit indices in each lane.
INLINE void gather_pairs(const codebook *grid, int count, const void *indices, words out[4]);

// Each byte of `lanes`, negated if that byte of `flags` has the one bit of that byte of `bits`.
INLINE words negate_flagged(words lanes, words flags, uint32_t bits);

// Float16 values: LANES of them from memory, and one from the low half of each lane.
INLINE floats load_halves(const void *source);
INLINE floats low_halves(words lanes);

// 16 bytes from each of LANES rows: out[i] gets word i of every row.
INLINE void load_transposed(const uint8_t *first_row, size_t stride, words out[4]);

// Not memcpy, which some compilers split into 16-byte moves.
typedef words loose_words __attribute__((aligned(1), may_alias));
INLINE words load_words(const void *source) { return *(const loose_words *)source; }
INLINE void store_words(void *target, words lanes) { *(loose_words *)target = lanes; }

INLINE int32_t load_int(const void *source) {
    int32_t loaded;
    memcpy(&loaded, source, sizeof loaded);
    return loaded;
}

INLINE ints splat(int32_t value) { return (ints){0} + value; }
INLINE floats splat_float(float value) { return value - (floats){0}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }
INLINE words add_to_bytes(words lanes, int value) { return (words)((bytes)lanes + (uint8_t)value); }

// Bytes of each lane rearranged: byte i of `order` names the byte that goes to place i.
INLINE words arrange_bytes(words lanes, uint32_t order) {
    static const uint32_t lane_starts[4] = {0, 0x04040404, 0x08080808, 0x0c0c0c0c};
    return shuffle(lanes, repeat16(lane_starts) + order);
}

// LANES unsigned bytes or 16-bit numbers from memory, one to a lane.
INLINE words widen_bytes(const void *source) {
    uint8_t narrow __attribute__((vector_size(LANES)));
    memcpy(&narrow, source, sizeof narrow);
    // GCC makes scalar code of a conversion that skips a width.
    typedef uint16_t halfway __attribute__((vector_size(2 * LANES)));
    return __builtin_convertvector(__builtin_convertvector(narrow, halfway), words);
}

INLINE words widen_shorts(const void *source) {
    uint16_t narrow __attribute__((vector_size(2 * LANES)));
    memcpy(&narrow, source, sizeof narrow);
    return __builtin_convertvector(narrow, words);
}

// Each lane's 32 bits from `if_set` where `mask` is all ones, and from `otherwise` elsewhere.
INLINE floats choose(ints mask, floats if_set, floats otherwise) {
    return (floats)((mask & (ints)if_set) | (~mask & (ints)otherwise));
}

INLINE size_t lane_index(const void *indices, int lane, int which, bool narrow) {
    const uint8_t *lane_bytes = (const uint8_t *)indices + 4 * lane;
    return narrow ? lane_bytes[which] : (uint32_t)load_int(lane_bytes) >> 16 * which & 0xffff;
}

// For instruction sets that have nothing better. Entries are `stride` bytes apart.
INLINE words gather_by_lane(const void *table, size_t stride, const void *indices, int which,
                            bool narrow) {
    ints entries = {0};
    EACH(lane, LANES) {
        size_t index = lane_index(indices, lane, which, narrow);
        entries[lane] = load_int((const uint8_t *)table + stride * index);
    }
    return (words)entries;
}

INLINE size_t parts(size_t total, size_t size) { return (total + size - 1) / size; }
INLINE size_t round_up(size_t value, size_t unit) { return parts(value, unit) * unit; }
INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
