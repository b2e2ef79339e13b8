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

INLINE void pack_quad(const uint8_t *source, size_t stride, size_t first, uint8_t *block) {
    EACH(p, PANELS) {
        words quad[4];
        load_transposed(source + p * LANES * stride + 4 * first, stride, quad);
        EACH(i, 4) store_words(block + (first + i) * WORD_STRIDE + p * VECTOR_BYTES, quad[i]);
    }
}

// Every block has at least 4 words, so the last four may overlap the four before.
INLINE void pack_block(const uint8_t *source, size_t stride, block_shape shape, uint8_t *block) {
    size_t count = shape.bytes / 4;
    ROLLED for (size_t first = 0; first < count; first += 4) {
        pack_quad(source + shape.first_word, stride, smaller(first, count - 4), block);
    }
    const uint8_t *odd = source + odd_offset(shape);
    uint8_t *odd_out = block + count * WORD_STRIDE;
    if (odd_bytes(shape) == 2) {
        EACH(row, TILE_ROWS) memcpy(odd_out + 2 * row, odd + row * stride, 2);
    } else if (odd_bytes(shape) == 1) {
        EACH(row, TILE_ROWS) odd_out[row] = odd[row * stride];
    }
}

#define MAX_BLOCK_BYTES 210

// Pack `blocks` blocks of a tile whose rows are `stride` bytes apart. Missing rows become zeros.
static void pack_tile(const uint8_t *source, size_t stride, size_t rows, size_t blocks,
                      block_shape shape, uint8_t *tile) {
    uint8_t padded[TILE_ROWS * MAX_BLOCK_BYTES];
    if (rows < TILE_ROWS) memset(padded, 0, TILE_ROWS * shape.bytes);
    for (size_t block = 0; block < blocks; block++, source += shape.bytes) {
        const uint8_t *from = source;
        size_t from_stride = stride;
        if (rows < TILE_ROWS) {
            for (size_t row = 0; row < rows; row++) {
                memcpy(padded + row * shape.bytes, source + row * stride, shape.bytes);
            }
            from = padded;
            from_stride = shape.bytes;
        }
        pack_block(from, from_stride, shape, tile + block * TILE_ROWS * shape.bytes);
    }
}
