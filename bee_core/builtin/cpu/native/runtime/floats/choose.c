#include <string.h>

#include "floats.h"

const bee_floats *bee_floats_named(const char *isa) {
#if defined(__x86_64__)
    if (!strcmp(isa, "avx512")) return &bee_floats_avx512;
    if (!strcmp(isa, "avx2")) return &bee_floats_avx2;
#elif defined(__aarch64__)
    if (!strcmp(isa, "neon")) return &bee_floats_neon;
#endif
    return strcmp(isa, "portable") ? NULL : &bee_floats_portable;
}
