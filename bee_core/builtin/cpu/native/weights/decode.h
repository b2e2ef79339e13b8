// What a decoder yields, and its tools for picking bits out of a packed block.
//
// A decoder turns group `g` of one block of LANES rows into its scheme's terms (types.h). `word(i)`
// is the block's i-th 32-bit word, as the file has it, in every row at once (panels.h). A step is
// four columns, one to a byte. Decoders are inlined, so what a caller does not use costs nothing.

typedef struct {
    words codes[8];  // One for each step.
    ints factor, min;
    floats scale, min_scale;
} group;

typedef void decoder(panel block, int g, group *out);

#define DECODER(name) INLINE void decode_##name(panel block, int g, group *out)

// `width` bits of each lane, from bit `from`.
INLINE words lane_bits(words lanes, int from, int width) {
    return lanes >> from & ((1u << width) - 1);
}

// `width` bits of each byte, moved from bit `from` to bit `to`.
INLINE words move_bits(words lanes, int from, int width, int to) {
    words moved = from >= to ? lanes >> (from - to) : lanes << (to - from);
    return moved & (0x01010101u * ((1u << width) - 1) << to);
}

INLINE words byte_bits(words lanes, int from, int width) {
    return move_bits(lanes, from, width, 0);
}

INLINE ints signed_byte(words lanes, int index) { return (ints)(lanes << (24 - 8 * index)) >> 24; }

// Bits 4 * step to 4 * step + 3 of each lane, widened to bytes of all ones or all zeros.
INLINE words bit_masks(words lanes, int step) {
    bytes wanted = (bytes)splat(step % 2 ? 0x80402010 : 0x08040201);
    return (words)(((bytes)arrange_bytes(lanes, 0x01010101u * (step / 2)) & wanted) == wanted);
}

// The commonest order of 4-bit codes: the low halves of `count` words, then their high halves.
INLINE words nibbles(panel block, int first_word, int count, int step) {
    return byte_bits(word(block, first_word + step % count), step / count % 2 * 4, 4);
}

// Indices below 16 replaced by the type's values, plus `zero`.
INLINE words look_up(int type, words indices, int zero) {
    return shuffle(add_to_bytes(repeat16(bee_codebooks[type].values), zero), indices);
}

// A byte is a fraction of 256 with up to five ternary digits.
INLINE words ternary_digit(words fractions, int digit) {
    static const uint8_t powers[5] = {1, 3, 9, 27, 81};
    const bytes rest = (bytes)fractions * powers[digit];
    return (words)(-(bytes)(rest > 85) - (bytes)(rest > 170));  // A comparison gives -1 for true.
}

// The magnitude of the 8-bit float in each lane's low 7 bits: 4 of exponent, 3 of fraction.
INLINE floats e4m3(words lanes) {
    ints magnitude = (ints)lanes & 0x7f;
    floats normal = (floats)((magnitude << 20) + (120 << 23));
    return choose(magnitude < 8, to_floats(magnitude) * 0x1p-9f, normal);
}
