// Decoders of the types that store indices into a grid of points with 4 or 8 coordinates.

// `zero` plus or minus the magnitudes, by this step's four bits of `signs`.
INLINE words with_signs(words magnitudes, words signs, int step, int zero) {
    bytes negative = (bytes)bit_masks(signs, step);
    return add_to_bytes((words)(((bytes)magnitudes ^ negative) - negative), zero);
}

// Each byte's 7 signs and an eighth, which makes the number of negative ones even.
INLINE words complete_signs(words sevens) {
    static const uint32_t parities[4] = {0x00808000, 0x80000080, 0x80000080, 0x00808000};
    return sevens | shuffle(repeat16(parities), byte_bits(sevens ^ sevens >> 4, 0, 4));
}

// The 32 signs that the low 28 bits of each lane stand for.
INLINE words expand_signs(words packed) {
    words halves = (packed & 0x3fff) | (packed << 2 & 0x3fff0000);
    return complete_signs((halves & 0x007f007f) | (halves << 1 & 0x7f007f00));
}

INLINE ints odd_factor(words lanes, int from, int width) {
    return (ints)lane_bits(lanes, from, width) * 2 + 1;
}

// Index `point` of a block that stores a byte for each, from word 0.
INLINE words index_byte(panel block, int first_point, int point) {
    return lane_bits(word(block, first_point / 4 + point / 4), point % 4 * 8, 8);
}

DECODER(iq3_xxs) {
    words signs_and_factor = word(block, 16 + g), signs = expand_signs(signs_and_factor);
    EACH(half, 2) {
        words points[4];
        gather_bytes(bee_codebooks[TYPE_IQ3_XXS], word_address(block, 2 * g + half), points);
        EACH(i, 4) out->codes[4 * half + i] = with_signs(points[i], signs, 4 * half + i, 32);
    }
    out->factor = odd_factor(signs_and_factor, 28, 4);
    out->scale = odd_half(block, 24) * 0.5f;  // A quarter, but the codebook is halved.
}

DECODER(iq3_s) {
    words ninth_bits = word(block, 16 + g / 4) >> g % 4 * 8;
    EACH(i, 8) {
        words index = index_byte(block, 8 * g, i) | (ninth_bits << (8 - i) & 0x100);
        words point = gather(bee_codebooks[TYPE_IQ3_S], 512, index);
        out->codes[i] = with_signs(point, word(block, 18 + g), i, 32);
    }
    out->factor = odd_factor(word(block, 26), 4 * g, 4);
    out->scale = odd_half(block, 27);
}

// Point `i` of a group, as two steps. The low 16 bits of `signs` are the group's.
INLINE void signed_point(int type, words index, words signs, int i, group *out) {
    words point[2];
    gather_pairs(bee_codebooks[type], index, point);
    EACH(j, 2) out->codes[2 * i + j] = with_signs(point[j], signs, 2 * i + j, 64);
}

DECODER(iq2_xxs) {
    words indices = word(block, g / 2 * 2) >> g % 2 * 16, rest = word(block, g / 2 * 2 + 1);
    words signs = expand_signs(rest) >> g % 2 * 16;
    EACH(i, 2) signed_point(TYPE_IQ2_XXS, lane_bits(indices, 8 * i, 8), signs, i, out);
    out->factor = odd_factor(rest, 28, 4);
    out->scale = odd_half(block, 16) * 0.125f;
}

// Each point has 16 bits: 9 of index, then 7 of signs.
DECODER(iq2_xs) {
    words points = word(block, g);
    words signs = complete_signs(lane_bits(points, 9, 7) | points >> 25 << 8);
    EACH(i, 2) signed_point(TYPE_IQ2_XS, lane_bits(points, 16 * i, 9), signs, i, out);
    out->factor = odd_factor(word(block, 16 + g / 8), g % 8 * 4, 4);
    out->scale = odd_half(block, 18) * 0.125f;
}

DECODER(iq2_s) {
    words low = word(block, g / 2) >> g % 2 * 16, signs = word(block, 8 + g / 2) >> g % 2 * 16;
    words high = word(block, 16 + g / 8) >> g % 8 * 4;
    EACH(i, 2) {
        words index = lane_bits(low, 8 * i, 8) | (high << (8 - 2 * i) & 0x300);
        signed_point(TYPE_IQ2_S, index, signs, i, out);
    }
    out->factor = odd_factor(word(block, 18 + g / 8), g % 8 * 4, 4);
    out->scale = odd_half(block, 20) * 0.125f;
}

// A ternary point moved up or down by an eighth, in eighths.
INLINE void shifted_point(int type, words index, words downwards, int i, group *out) {
    words point[2];
    gather_pairs(bee_codebooks[type], index, point);
    bytes centre = (bytes)(0x21212121 - arrange_bytes(downwards << 1, 0));
    EACH(j, 2) out->codes[2 * i + j] = (words)((bytes)(point[j] << 3 & 0xf8f8f8f8) + centre);
}

// Each group has 16 bits: the top 3 of four indices, 3 of factor, and the direction.
DECODER(iq1_s) {
    words rest = word(block, 8 + g / 2) >> g % 2 * 16;
    EACH(i, 4) {
        words index = index_byte(block, 4 * g, i) | lane_bits(rest, 3 * i, 3) << 8;
        shifted_point(TYPE_IQ1_S, index, lane_bits(rest, 15, 1), i, out);
    }
    out->factor = odd_factor(rest, 12, 3);
    out->scale = odd_half(block, 12) * 0.125f;
}

// Each point has a nibble: the top 3 bits of its index, and the direction. Words 12 and 13 are
// four times 16 bits: four factors, then a nibble of the scale.
DECODER(iq1_m) {
    words low = word(block, g / 2) >> g % 2 * 16, rest = word(block, 8 + g / 4) >> g % 4 * 8;
    EACH(i, 2) {
        words index = lane_bits(low, 8 * i, 8) | lane_bits(rest, 4 * i, 3) << 8;
        shifted_point(TYPE_IQ1_M, index, lane_bits(rest, 4 * i + 3, 1), i, out);
    }
    out->factor = odd_factor(word(block, 12 + g / 8), g / 4 % 2 * 16 + g % 4 * 3, 3);
    words half = {0};
    EACH(i, 4) half |= lane_bits(word(block, 12 + i / 2), i % 2 * 16 + 12, 4) << 4 * i;
    out->scale = low_halves(half) * 0.125f;
}
