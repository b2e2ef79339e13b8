#include "catalog.h"

#include <string.h>

#include "targets.h"
#include "types.h"

#if BEE_HAS_X86
#include <cpuid.h>
#elif BEE_HAS_NEON && defined(__linux__)
#include <sys/auxv.h>
#endif

#define QUANTISED_TYPE(name, decoder, scheme, columns, bytes, ...) {#name, columns, bytes},
#define FLOAT_TYPE(name, loader, bytes) {#name, 1, bytes},
const bee_weight_type bee_weight_types[] = {
    BEE_QUANTISED_TYPES(QUANTISED_TYPE) BEE_FLOAT_TYPES(FLOAT_TYPE){NULL, 0, 0}};

const char *const bee_isa_names[] = {"avx512", "avx2", "neon", "portable", NULL};

codebook bee_codebooks[TYPE_COUNT];

extern const kernel_tables bee_weights_avx512, bee_weights_avx2, bee_weights_neon;
extern const kernel_tables bee_weights_portable;

#if BEE_HAS_X86
static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
#ifdef BEE_SIMDE
    return true;
#else
    return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
#endif
}
#endif

#if BEE_HAS_NEON
static bool has_neon(void) {
#ifdef __ARM_FEATURE_DOTPROD
    return true;
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}
#endif

static const kernel_tables *find_tables(const char *isa) {
#if BEE_HAS_X86
    if (!strcmp(isa, "avx512") && has_avx512()) return &bee_weights_avx512;
    if (!strcmp(isa, "avx2") && has_avx2()) return &bee_weights_avx2;
#endif
#if BEE_HAS_NEON
    if (!strcmp(isa, "neon") && has_neon()) return &bee_weights_neon;
#endif
    return strcmp(isa, "portable") ? NULL : &bee_weights_portable;
}

const bee_weight_kernels *bee_find_kernels(int type, const char *isa, int in_place) {
    const kernel_tables *tables = find_tables(isa);
    return tables ? &(*tables)[type][in_place != 0] : NULL;
}

// The nibble that means these two values. `used` counts the nibbles that have a meaning so far.
static int nibble_for(codebook *book, int8_t first, int8_t last, int *used) {
    for (int nibble = 0; nibble < *used; nibble++) {
        if (book->levels[0][nibble] == first && book->levels[1][nibble] == last) return nibble;
    }
    book->levels[0][*used] = first;
    book->levels[1][*used] = last;
    return (*used)++;
}

static void shorten_points(codebook *book, size_t count, int coordinates) {
    static const int places[4] = {0, 8, 4, 12};  // The two low nibbles, then the two high ones.
    int used = 0;
    for (size_t index = 0; index < count; index++) {
        const int8_t *first = book->values + index * coordinates, *last = first + coordinates - 4;
        uint16_t point = 0;
        for (int i = 0; i < 4; i++) {
            point |= nibble_for(book, first[i], last[i], &used) << places[i];
        }
        book->points[index] = point;
    }
}

void bee_set_codebook(int type, const int8_t *values, size_t count) {
    codebook *book = &bee_codebooks[type];
    const int coordinates = type == TYPE_IQ3_XXS || type == TYPE_IQ3_S ? 4 : 8;
    if (count > (size_t)MAX_POINTS * coordinates) count = MAX_POINTS * coordinates;
    // IQ3_XXS's values are all even. Halved, they fit a scheme that sums twice as many in 16 bits.
    const int divisor = type == TYPE_IQ3_XXS ? 2 : 1;
    for (size_t i = 0; i < count; i++) book->values[i] = (int8_t)(values[i] / divisor);
    if (count > 16) shorten_points(book, count / coordinates, coordinates);  // A grid.
}
