// Finding kernels: by weight type, and by the instruction sets that this CPU has.
#ifndef BEE_WEIGHT_CATALOG_H
#define BEE_WEIGHT_CATALOG_H

#include "weights.h"

typedef struct {
    const char *name;  // ggml's.
    size_t block_columns;
    size_t block_bytes;
} bee_weight_type;

// A type is its index in this list, which ends with a NULL name.
extern const bee_weight_type bee_weight_types[];

// Best first; ends with NULL.
extern const char *const bee_isa_names[];

// NULL if this CPU or this build lacks the instruction set.
const bee_weight_kernels *bee_find_kernels(int type, const char *isa, int in_place);

// Give a type the values behind its indices, entry after entry, before its kernels first run.
void bee_set_codebook(int type, const int8_t *values, size_t count);

#endif
