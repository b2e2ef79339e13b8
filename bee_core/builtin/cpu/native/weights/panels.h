// The packed layout: the file's own blocks, transposed in 32-bit words.
//
// Tile   TILE_ROWS rows, block after block. A block is word 0 of each row, word 1 of each row, and
//        so on; then the one or two odd bytes of each row, if its size is no multiple of 4.
// Panel  The LANES rows of a tile that share a vector.
// Why    It is as large as the file, one routine packs every type, and that routine is fast enough
//        to run on the fly, so weights read in place go through the same kernels.

#define PANELS 2
#define TILE_ROWS (PANELS * LANES)
#define WORD_STRIDE (4 * TILE_ROWS)

typedef struct {
    size_t columns, bytes;
    size_t first_word;  // Odd bytes come before the words if this is not 0, and otherwise after.
} block_shape;

INLINE size_t odd_bytes(block_shape shape) { return shape.bytes % 4; }

INLINE size_t odd_offset(block_shape shape) {
    return shape.first_word ? 0 : shape.bytes - odd_bytes(shape);
}

typedef struct {
    const uint8_t *block;
    int index;
} panel;

INLINE const uint8_t *word_address(panel of, ptrdiff_t index) {
    return of.block + index * WORD_STRIDE + of.index * VECTOR_BYTES;
}

INLINE words word(panel of, int index) { return load_words(word_address(of, index)); }

// The float16 or the byte that a block has besides its `count` words.
INLINE floats odd_half(panel of, int count) {
    return load_halves(of.block + count * WORD_STRIDE + of.index * LANES * 2);
}

INLINE words odd_byte(panel of, int count) {
    return widen_bytes(of.block + count * WORD_STRIDE + of.index * LANES);
}

INLINE void pack_quad(const uint8_t *source, size_t stride, size_t first, uint8_t *panel_words) {
    words quad[4];
    source += 4 * first;
    SETTLE_POINTER(source);
    load_transposed(source, stride, quad);
    EACH(i, 4) store_words(panel_words + (first + i) * WORD_STRIDE, quad[i]);
}

// Pack `blocks` blocks of a whole tile, whose rows are `stride` bytes apart.
INLINE void pack_blocks(const uint8_t *source, size_t stride, size_t blocks, uint8_t *block,
                        block_shape shape) {
    const size_t count = shape.bytes / 4, odd = odd_bytes(shape);
    for (; blocks > 0; blocks--, source += shape.bytes, block += TILE_ROWS * shape.bytes) {
        ROLLED for (size_t p = 0; p < PANELS; p++) {
            const uint8_t *rows = source + p * LANES * stride;
            uint8_t *panel_words = block + p * VECTOR_BYTES;
            // Every block has at least 4 words, so the last four may overlap the four before.
            ROLLED for (size_t first = 0; first + 4 < count; first += 4) {
                pack_quad(rows + shape.first_word, stride, first, panel_words);
            }
            pack_quad(rows + shape.first_word, stride, count - 4, panel_words);
            const uint8_t *from = rows + odd_offset(shape);
            uint8_t *to = block + count * WORD_STRIDE + p * LANES * odd;
            SETTLE_POINTER(from);
            EACH(lane, LANES) memcpy(to + lane * odd, from + lane * stride, odd);
        }
    }
}
