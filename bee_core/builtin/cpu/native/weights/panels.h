// The packed layout: the file's own blocks, transposed in 32-bit words.
//
// Panel  One block of LANES rows: word 0 of each row, word 1 of each row, and so on; then the one or
//        two odd bytes of each row, if the block's size is no multiple of 4.
// Tile   TILE_ROWS rows: PANELS panels for the first block of columns, then for the next.
// Why    It is as large as the file, one routine packs every type, and that routine is fast enough
//        to run on the fly, so weights read in place go through the same kernels.

#define PANELS 2
#define TILE_ROWS (PANELS * LANES)

typedef struct {
    size_t columns, bytes;
    size_t first_word;  // Odd bytes come before the words if this is not 0, and otherwise after.
} block_shape;

INLINE size_t odd_bytes(block_shape shape) { return shape.bytes % 4; }

INLINE size_t odd_offset(block_shape shape) {
    return shape.first_word ? 0 : shape.bytes - odd_bytes(shape);
}

INLINE void pack_quad(const uint8_t *source, size_t stride, size_t first, uint8_t *panel) {
    words quad[4];
    load_transposed(source + 4 * first, stride, quad);
    EACH(i, 4) memcpy(panel + (first + i) * VECTOR_BYTES, &quad[i], VECTOR_BYTES);
}

// Every block has at least 4 words, so the last four may overlap the four before.
INLINE void pack_panel(const uint8_t *source, size_t stride, block_shape shape, uint8_t *panel) {
    size_t count = shape.bytes / 4;
    ROLLED for (size_t first = 0; first + 4 < count; first += 4) {
        pack_quad(source + shape.first_word, stride, first, panel);
    }
    pack_quad(source + shape.first_word, stride, count - 4, panel);

    const uint8_t *odd = source + odd_offset(shape);
    uint8_t *odd_out = panel + count * VECTOR_BYTES;
    if (odd_bytes(shape) == 2) {
        EACH(lane, LANES) memcpy(odd_out + 2 * lane, odd + lane * stride, 2);
    } else if (odd_bytes(shape) == 1) {
        EACH(lane, LANES) odd_out[lane] = odd[lane * stride];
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
        ROLLED for (int panel = 0; panel < PANELS; panel++, tile += LANES * shape.bytes) {
            pack_panel(from + panel * LANES * from_stride, from_stride, shape, tile);
        }
    }
}
