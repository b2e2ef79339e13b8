// Decoders of the types with blocks of 256 columns whose codes are stored as plain bits.

INLINE void two_scales(words halves, group *out) {
    out->scale = low_halves(halves);
    out->min_scale = low_halves(halves >> 16);
}

// 2-bit codes come 128 columns to 8 words, the first 32 columns in each byte's lowest bits.
INLINE words two_bits(panel block, int first_word, int step, int to) {
    return move_bits(word(block, first_word + step / 32 * 8 + step % 8), step / 8 % 4 * 2, 2, to);
}

// 1-bit codes come 256 columns to 8 words, in the same way.
INLINE words one_bit(panel block, int first_word, int step, int to) {
    return move_bits(word(block, first_word + step % 8), step / 8, 1, to);
}

DECODER(q2_k) {
    EACH(i, 4) out->codes[i] = two_bits(block, 4, 4 * g + i, 0);
    out->factor = (ints)lane_bits(word(block, g / 4), g % 4 * 8, 4);
    out->min = (ints)lane_bits(word(block, g / 4), g % 4 * 8 + 4, 4);
    two_scales(word(block, 20), out);
}

DECODER(q3_k) {
    EACH(i, 4) {
        words code = two_bits(block, 8, 4 * g + i, 0) | one_bit(block, 0, 4 * g + i, 2);
        out->codes[i] = add_to_bytes(code, 32 - 4);
    }
    words low = lane_bits(word(block, 24 + g / 4 % 2), g % 4 * 8 + g / 8 * 4, 4);
    words high = lane_bits(word(block, 26), g % 4 * 8 + g / 4 * 2, 2);
    out->factor = (ints)(low | high << 4) - 32;
    out->scale = odd_half(block, 27);
}

// Words 1 and 2 hold the first four factors and mins. The other four have their low nibbles in
// word 3 and their top two bits above the first four.
INLINE ints six_bits(panel block, int which, int g) {
    words first = word(block, 1 + which);
    words last = byte_bits(word(block, 3), 4 * which, 4) | move_bits(first, 6, 2, 4);
    return (ints)lane_bits(g < 4 ? first : last, g % 4 * 8, 6);
}

INLINE void factors_and_mins(panel block, int g, group *out) {
    out->factor = six_bits(block, 0, g);
    out->min = six_bits(block, 1, g);
    two_scales(word(block, 0), out);
}

DECODER(q4_k) {
    EACH(i, 8) out->codes[i] = nibbles(block, 4 + g / 2 * 8, 8, 8 * g + i);
    factors_and_mins(block, g, out);
}

DECODER(q5_k) {
    EACH(i, 8) {
        int step = 8 * g + i;
        out->codes[i] = nibbles(block, 12 + g / 2 * 8, 8, step) | one_bit(block, 4, step, 4);
    }
    factors_and_mins(block, g, out);
}

DECODER(q6_k) {
    EACH(i, 4) {
        int step = 4 * g + i;
        out->codes[i] = nibbles(block, g / 8 * 16, 16, step) | two_bits(block, 32, step, 4);
    }
    out->factor = signed_byte(word(block, 48 + g / 4), g % 4);
    out->scale = odd_half(block, 52);
}

DECODER(iq4_xs) {
    EACH(i, 8) out->codes[i] = look_up(TYPE_IQ4_XS, nibbles(block, 2 + 4 * g, 4, i), 0);
    words low = lane_bits(word(block, 1), 4 * g, 4);
    words high = lane_bits(word(block, 0), 16 + 2 * g, 2);
    out->factor = (ints)(low | high << 4) - 32;
    out->scale = low_halves(word(block, 0));
}

// 160 columns share the first 8 words, 80 the next 4, and 16 the last.
DECODER(tq1_0) {
    EACH(i, 4) {
        int index = g < 10 ? g % 2 * 4 + i : g < 15 ? 8 + i : 12;
        int digit = g < 10 ? g / 2 : g < 15 ? g - 10 : i;
        out->codes[i] = add_to_bytes(ternary_digit(word(block, index), digit), 32 - 1);
    }
    out->factor = splat(1);
    out->scale = odd_half(block, 13);
}

DECODER(tq2_0) {
    EACH(i, 8) out->codes[i] = add_to_bytes(two_bits(block, 0, 8 * g + i, 0), 32 - 1);
    out->factor = splat(1);
    out->scale = odd_half(block, 16);
}
