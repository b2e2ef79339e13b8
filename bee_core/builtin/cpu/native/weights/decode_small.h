// Decoders of the types with a float scale for every 16 to 128 columns, and no factors.

DECODER(q4_0) {
    EACH(i, 8) out->codes[i] = add_to_bytes(nibbles(block, 0, 4, i), 8);
    out->scale = odd_half(block, 4);
}

// Word 0 holds the scale, then an offset that is added to every weight.
INLINE void scale_and_offset(panel block, group *out) {
    out->scale = low_halves(word(block, 0));
    out->min_scale = -low_halves(word(block, 0) >> 16);
    out->min = splat(1);
}

DECODER(q4_1) {
    EACH(i, 8) out->codes[i] = nibbles(block, 1, 4, i);
    scale_and_offset(block, out);
}

// A word of 32 fifth bits, then four words of nibbles.
INLINE words five_bits(panel block, int first_word, int step) {
    words fifth = bit_masks(word(block, first_word), step) & 0x10101010;
    return nibbles(block, first_word + 1, 4, step) | fifth;
}

DECODER(q5_0) {
    EACH(i, 8) out->codes[i] = five_bits(block, 0, i);
    out->scale = odd_half(block, 5);
}

DECODER(q5_1) {
    EACH(i, 8) out->codes[i] = five_bits(block, 1, i);
    scale_and_offset(block, out);
}

DECODER(q8_0) {
    EACH(i, 8) out->codes[i] = word(block, i);
    out->scale = odd_half(block, 8);
}

// One bit for each weight: -1 or 1.
DECODER(q1_0) {
    EACH(i, 8) out->codes[i] = add_to_bytes(bit_masks(word(block, g), i) & 0x02020202, 15);
    out->scale = odd_half(block, 4);
}

// Four consecutive weights to a byte: -1 to 2.
DECODER(q2_0) {
    EACH(i, 8) {
        words four = lane_bits(word(block, 2 * g + i / 4), i % 4 * 8, 8);
        words spread = four | four << 6 | four << 12 | four << 18;
        out->codes[i] = add_to_bytes(byte_bits(spread, 0, 2), 15);
    }
    out->scale = odd_half(block, 4);
}

// The same codes as Q2_0, with a scale for 128.
DECODER(pq2_0) {
    EACH(i, 8) out->codes[i] = byte_bits(word(block, 2 * g + i / 4), i % 4 * 2, 2);
    out->factor = splat(1);
    out->scale = odd_half(block, 8);
}

// 80 columns share the first 4 words, 40 the next 2, and 8 the two bytes before the scale.
DECODER(ptq1_0) {
    EACH(i, 8) {
        const int step = 8 * g + i;
        if (step < 20) {
            out->codes[i] = ternary_digit(word(block, step % 4), step / 4);
        } else if (step < 30) {
            out->codes[i] = ternary_digit(word(block, 4 + step % 2), (step - 20) / 2);
        } else {
            const words two = word(block, 6) & 0xffff;
            out->codes[i] = ternary_digit(two | (words)((bytes)two * 3) << 16, (step - 30) * 2);
        }
    }
    out->factor = splat(1);
    out->scale = low_halves(word(block, 6) >> 16);
}

DECODER(iq4_nl) {
    EACH(i, 8) out->codes[i] = look_up(TYPE_IQ4_NL, nibbles(block, 0, 4, i), 0);
    out->scale = odd_half(block, 4);
}

// The codebook holds doubled values, so a scale byte e means 2 ** (e - 128).
DECODER(mxfp4) {
    EACH(i, 8) out->codes[i] = look_up(TYPE_MXFP4, nibbles(block, 0, 4, i), 16);
    ints exponent = (ints)odd_byte(block, 4);
    floats subnormal = (floats)((exponent + 1) << 21);
    out->scale = choose(exponent < 2, subnormal, (floats)((exponent - 1) << 23));
}

// Word 0 holds an 8-bit float for each group. Its NaN counts as 0.
DECODER(nvfp4) {
    EACH(i, 4) out->codes[i] = look_up(TYPE_NVFP4, nibbles(block, 1 + 2 * g, 2, i), 16);
    words scale = lane_bits(word(block, 0), 8 * g, 8);
    out->scale = choose(scale == 0x7f, splat_float(0), e4m3(scale) * 0.5f);
}
