// Builds one instruction set's kernels from the templates, and lists them in TABLES.
//
// A new quantised type needs a decoder and a line in types.h. A new instruction set needs the
// vocabulary of vectors.h and a line in catalog.c.

#include "panels.h"
#include "prefetch.h"

#include "decode.h"
#include "decode_grid.h"
#include "decode_large.h"
#include "decode_small.h"

#include "arithmetic.h"
#include "fused.h"
#include "inputs.h"
#include "unpacked.h"

#include "floats.h"
#include "quantised.h"

#if TILE_INPUTS == 2
#define EACH_TILE(X, name) X(name, 1) X(name, 2)
#elif TILE_INPUTS == 4
#define EACH_TILE(X, name) X(name, 1) X(name, 2) X(name, 3) X(name, 4)
#else
#define EACH_TILE(X, name) X(name, 1) X(name, 2) X(name, 3) X(name, 4) X(name, 5) X(name, 6)
#endif

#define DEFINE_TILE(name, count) \
    static void name##_tile##count(const tile_job *job) { multiply_unpacked(job, count, name()); }
#define LIST_TILE(name, count) name##_tile##count,

#define DEFINE_SCHEME(name, ...)                                                   \
    INLINE scheme name(void) { return (scheme){__VA_ARGS__}; }                     \
    static const scheme name##_scheme = {__VA_ARGS__};                             \
    static size_t name##_input_bytes(size_t columns) {                             \
        return input_row_bytes(name(), columns);                                   \
    }                                                                              \
    static void name##_prepare(const float *row, size_t columns, void *prepared) { \
        prepare_row(row, columns, prepared, name());                               \
    }                                                                              \
    EACH_TILE(DEFINE_TILE, name)                                                   \
    static tile_kernel *const name##_tiles[] = {EACH_TILE(LIST_TILE, name)};

BEE_SCHEMES(DEFINE_SCHEME)

#define DEFINE_QUANTISED(id, name, scheme, columns, bytes, first_word, fused)                      \
    static void name##_pack(const uint8_t *source, size_t stride, size_t blocks, uint8_t *tile) {  \
        pack_blocks(source, stride, blocks, tile, (block_shape){columns, bytes, first_word});      \
    }                                                                                              \
    static inline void name##_one(const fused_job *job) {                                          \
        multiply_one(*job, bytes, decode_##name, scheme());                                        \
    }                                                                                              \
    static inline void name##_few(const fused_job *job) {                                          \
        multiply_few(*job, bytes, decode_##name, scheme());                                        \
    }                                                                                              \
    static void name##_unpack(const uint8_t *tile, size_t blocks, term *terms) {                   \
        block_shape shape = {columns, bytes, first_word};                                          \
        unpack_blocks(tile, blocks, terms, shape, decode_##name, scheme(), FUSED_INPUTS && fused); \
    }                                                                                              \
    static const quantised_type name##_type = {                                                    \
        &scheme##_scheme,                                                                          \
        .shape = {columns, bytes, first_word},                                                     \
        .pack = name##_pack,                                                                       \
        .one = FUSED_INPUTS && fused ? name##_one : NULL,                                          \
        .few = FUSED_INPUTS && fused ? name##_few : NULL,                                          \
        .unpack = name##_unpack,                                                                   \
        .tiles = scheme##_tiles};

BEE_QUANTISED_TYPES(DEFINE_QUANTISED)

#define DEFINE_FLOAT_TILE(name, bytes, count)              \
    static void name##_tile##count(const float_job *job) { \
        multiply_floats(job, count, load_##name, bytes);   \
    }

#define DEFINE_FLOAT(id, name, bytes)                                               \
    DEFINE_FLOAT_TILE(name, bytes, 1)                                               \
    DEFINE_FLOAT_TILE(name, bytes, 2)                                               \
    DEFINE_FLOAT_TILE(name, bytes, 3)                                               \
    DEFINE_FLOAT_TILE(name, bytes, 4)                                               \
    static void name##_read_row(const bee_matrix *matrix, size_t row, float *out) { \
        read_floats(matrix, row, out, load_##name, bytes);                          \
    }                                                                               \
    static const float_type name##_type = {                                         \
        .value_bytes = bytes,                                                       \
        .worth_widening = bytes < 4 && !(FREE_HALVES && TYPE_##id == TYPE_F16),     \
        .tiles = {name##_tile1, name##_tile2, name##_tile3, name##_tile4}};

BEE_FLOAT_TYPES(DEFINE_FLOAT)

#define QUANTISED_TABLE(name, scheme, packer)  \
    {.tile_rows = TILE_ROWS,                   \
     .input_format = FORMAT_##scheme,          \
     .packed_bytes = quantised_packed_bytes,   \
     .pack = packer,                           \
     .input_bytes = scheme##_input_bytes,      \
     .prepare = scheme##_prepare,              \
     .scratch_bytes = quantised_scratch_bytes, \
     .multiply = quantised_multiply,           \
     .read_row = quantised_read_row,           \
     .details = &name##_type}

#define FLOAT_TABLE(name)                  \
    {.tile_rows = TILE_ROWS,               \
     .input_format = FORMAT_FLOATS,        \
     .packed_bytes = float_packed_bytes,   \
     .input_bytes = float_input_bytes,     \
     .prepare = float_prepare,             \
     .scratch_bytes = float_scratch_bytes, \
     .multiply = float_multiply,           \
     .read_row = name##_read_row,          \
     .details = &name##_type}

#define LIST_QUANTISED(id, name, scheme, ...) \
    {QUANTISED_TABLE(name, scheme, quantised_pack), QUANTISED_TABLE(name, scheme, NULL)},
#define LIST_FLOAT(id, name, bytes) {FLOAT_TABLE(name), FLOAT_TABLE(name)},

const kernel_tables TABLES = {BEE_QUANTISED_TYPES(LIST_QUANTISED) BEE_FLOAT_TYPES(LIST_FLOAT)};
