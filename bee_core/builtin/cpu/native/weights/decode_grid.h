// Decoders of the types that store indices into a grid of points with 4 or 8 coordinates.

// `zero` plus or minus the magnitudes, by this step's four bits of `signs`.
INLINE words with_signs(words magnitudes, words signs, int step, int zero) {
    words flags = arrange_bytes(signs, 0x01010101u * (step / 2));
    return add_to_bytes(negate_flagged(magnitudes, flags, 0x08040201u << step % 2 * 4), zero);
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

// Bytes 2 * pair and 2 * pair + 1 from `first_word` on, as the two halves of each lane.
INLINE words byte_pair(panel block, int first_word, int pair) {
    words two = word(block, first_word + pair / 2) >> pair % 2 * 16;
    return arrange_bytes(two, 0x01010000) & 0x00ff00ff;
}

// The high bits of two indices, each `width` wide and `apart` from the other, for `byte_pair`.
INLINE words high_pair(words bits, int width, int apart) {
    uint32_t mask = (1u << width) - 1;
    return (bits << 8 & mask << 8) | (bits << (24 - apart) & mask << 24);
}

// Indices reach the integer registers through memory: extracting lanes costs more.
#define STORE_NOW(indices) __asm__("" : "+m"(indices))

DECODER(iq3_xxs) {
    words signs_and_factor = word(block, 16 + g), signs = expand_signs(signs_and_factor);
    EACH(pair, 4) {
        words points[2];
        const uint8_t *indices = word_address(block, 2 * g + pair / 2) + pair % 2 * 2;
        gather(&bee_codebooks[TYPE_IQ3_XXS], 256, indices, points);
        EACH(i, 2) out->codes[2 * pair + i] = with_signs(points[i], signs, 2 * pair + i, 32);
    }
    out->factor = odd_factor(signs_and_factor, 28, 4);
    out->scale = odd_half(block, 24) * 0.5f;  // A quarter, but the codebook is halved.
}

DECODER(iq3_s) {
    words ninth_bits = word(block, 16 + g / 4) >> g % 4 * 8, signs = word(block, 18 + g);
    words indices[4];
    EACH(pair, 4) {
        indices[pair] = byte_pair(block, 2 * g, pair) | high_pair(ninth_bits >> 2 * pair, 1, 1);
    }
    STORE_NOW(indices);
    EACH(pair, 4) {
        words points[2];
        gather(&bee_codebooks[TYPE_IQ3_S], 512, &indices[pair], points);
        EACH(i, 2) out->codes[2 * pair + i] = with_signs(points[i], signs, 2 * pair + i, 32);
    }
    out->factor = odd_factor(word(block, 26), 4 * g, 4);
    out->scale = odd_half(block, 27);
}

// A group of two points. Its signs are the low 16 bits of `signs`.
INLINE void signed_points(int type, int count, words indices, words signs, group *out) {
    STORE_NOW(indices);
    gather_pairs(&bee_codebooks[type], count, &indices, out->codes);
    EACH(i, 4) out->codes[i] = with_signs(out->codes[i], signs, i, 64);
}

DECODER(iq2_xxs) {
    words rest = word(block, g / 2 * 2 + 1), signs = expand_signs(rest) >> g % 2 * 16;
    signed_points(TYPE_IQ2_XXS, 256, byte_pair(block, g / 2 * 2, g % 2), signs, out);
    out->factor = odd_factor(rest, 28, 4);
    out->scale = odd_half(block, 16) * 0.125f;
}

// Each point has 16 bits: 9 of index, then 7 of signs.
DECODER(iq2_xs) {
    words points = word(block, g);
    words signs = complete_signs(lane_bits(points, 9, 7) | points >> 25 << 8);
    signed_points(TYPE_IQ2_XS, 512, points & 0x01ff01ff, signs, out);
    out->factor = odd_factor(word(block, 16 + g / 8), g % 8 * 4, 4);
    out->scale = odd_half(block, 18) * 0.125f;
}

DECODER(iq2_s) {
    words high = high_pair(word(block, 16 + g / 8) >> g % 8 * 4, 2, 2);
    words signs = word(block, 8 + g / 2) >> g % 2 * 16;
    signed_points(TYPE_IQ2_S, 1024, byte_pair(block, 0, g) | high, signs, out);
    out->factor = odd_factor(word(block, 18 + g / 8), g % 8 * 4, 4);
    out->scale = odd_half(block, 20) * 0.125f;
}

// Two ternary points in eighths, each moved by one: down if its bit of `downwards` is set, which is
// bit 0 for the first and bit `apart` for the second.
INLINE void shifted_points(int type, words indices, words downwards, int apart, words codes[4]) {
    STORE_NOW(indices);
    gather_pairs(&bee_codebooks[type], 2048, &indices, codes);
    EACH(i, 4) {
        words centre = 0x21212121 - arrange_bytes(lane_bits(downwards, i / 2 * apart, 1) << 1, 0);
        codes[i] = (words)((bytes)(codes[i] << 3 & 0xf8f8f8f8) + (bytes)centre);
    }
}

// Each group has 16 bits: the top 3 of four indices, 3 of factor, and the direction.
DECODER(iq1_s) {
    words rest = word(block, 8 + g / 2) >> g % 2 * 16;
    EACH(pair, 2) {
        words indices = byte_pair(block, g, pair) | high_pair(rest >> 6 * pair, 3, 3);
        shifted_points(TYPE_IQ1_S, indices, rest >> 15, 0, out->codes + 4 * pair);
    }
    out->factor = odd_factor(rest, 12, 3);
    out->scale = odd_half(block, 12) * 0.125f;
}

// Each point has a nibble: the top 3 bits of its index, and the direction. Words 12 and 13 are
// four times 16 bits: four factors, then a nibble of the scale.
DECODER(iq1_m) {
    words rest = word(block, 8 + g / 4) >> g % 4 * 8;
    words indices = byte_pair(block, 0, g) | high_pair(rest, 3, 4);
    shifted_points(TYPE_IQ1_M, indices, rest >> 3, 4, out->codes);
    out->factor = odd_factor(word(block, 12 + g / 8), g / 4 % 2 * 16 + g % 4 * 3, 3);
    words half = {0};
    EACH(i, 4) half |= lane_bits(word(block, 12 + i / 2), i % 2 * 16 + 12, 4) << 4 * i;
    out->scale = low_halves(half) * 0.125f;
}
