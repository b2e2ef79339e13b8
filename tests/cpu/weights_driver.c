// Runs the weight kernels for test_weights.py, under an emulator or on the machine itself.
//
// Usage   weights_driver TYPE ISA IN_PLACE ROWS COLUMNS CODEBOOK_BYTES INPUTS [COUNT TILES]...
// Reads   The codebook, the stored matrix, and INPUTS rows of floats.
// Writes  Every weight as a float; then, for each case, the products of the first COUNT inputs,
//         taken TILES tiles of rows at a time.
// Bounds  Every buffer ends at a page that faults, so a kernel that runs over is caught.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "weights/catalog.h"

static void *guarded(size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE)) abort();
    memset(start, 0xff, usable);
    return start + usable - bytes;
}

static void *read_input(size_t bytes) {
    void *data = guarded(bytes);
    if (fread(data, 1, bytes, stdin) != bytes) abort();
    return data;
}

static void write_products(const bee_matrix *matrix, const float *inputs, size_t count,
                           size_t tiles) {
    const bee_weight_kernels *kernels = matrix->kernels;
    const size_t rows = matrix->rows, columns = matrix->columns;
    const size_t stride = kernels->input_bytes(columns);
    const size_t step = tiles ? tiles * kernels->tile_rows : rows;
    char *prepared = guarded(count * stride);
    void *scratch = guarded(kernels->scratch_bytes(columns));
    float *out = guarded(count * rows * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        kernels->prepare(inputs + i * columns, columns, prepared + i * stride);
    }
    for (size_t begin = 0; begin < rows; begin += step) {
        const size_t end = begin + step < rows ? begin + step : rows;
        kernels->multiply(matrix, begin, end, prepared, count, out, rows, scratch);
    }
    fwrite(out, sizeof(float), count * rows, stdout);
}

int main(int argc, char **argv) {
    int type = 0;
    while (strcmp(bee_weight_types[type].name, argv[1])) type++;
    const bee_weight_kernels *kernels = bee_find_kernels(type, argv[2], atoi(argv[3]));
    if (!kernels) return fprintf(stderr, "No %s kernels here.\n", argv[2]);
    const size_t rows = atol(argv[4]), columns = atol(argv[5]), codebook_bytes = atol(argv[6]);
    const size_t blocks = rows * columns / bee_weight_types[type].block_columns;

    bee_set_codebook(type, read_input(codebook_bytes), codebook_bytes);
    const void *stored = read_input(blocks * bee_weight_types[type].block_bytes);
    const float *inputs = read_input(atol(argv[7]) * columns * sizeof(float));
    bee_matrix matrix = {kernels, stored, rows, columns};
    if (kernels->pack) {
        matrix.data = guarded(kernels->packed_bytes(&matrix));
        for (size_t begin = 0; begin < rows; begin += 64) {
            kernels->pack(&matrix, stored, begin, begin + 64 < rows ? begin + 64 : rows);
        }
    }
    float *row_values = guarded(columns * sizeof(float));
    for (size_t row = 0; row < rows; row++) {
        kernels->read_row(&matrix, row, row_values);
        fwrite(row_values, sizeof(float), columns, stdout);
    }
    for (int i = 8; i + 1 < argc; i += 2) {
        write_products(&matrix, inputs, atol(argv[i]), atol(argv[i + 1]));
    }
    return 0;
}
