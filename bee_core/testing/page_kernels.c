// Run one page through a codec's CPU kernels, for page_kernels.py under emulation.
//
// Built with -include of the codec's header and -DTABLE=<a struct of its kernels>, and with
// -DPREPARED=<type of one prepared query's 64 channels> if the table has `prepare`.
// Input   Four int32: head_dim, skip, count, bytes of context. Then the context, the page's
//         halves, `count` queries and `count` rows of weights.
// Output  Floats: decoded keys and values; then scores and sums, first from one call for all the
//         queries and then from one call for each.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static void *take(size_t size) {
    void *bytes = malloc(size + 1);
    if (fread(bytes, 1, size, stdin) != size) exit(1);
    return bytes;
}

int main(void) {
    const int32_t *sizes = take(4 * sizeof(int32_t));
    const int dim = sizes[0], skip = sizes[1], count = sizes[2];
    const void *context = take(sizes[3]);
    const uint16_t *halves = take(128 * dim * sizeof(uint16_t));
    const char *queries = take(count * dim * sizeof(float));
    const float *weights = take(count * 128 * sizeof(float));

    uint8_t *keys = calloc(129, 4 * dim), *values = calloc(129, 4 * dim);
    float *decoded = calloc(2 * 128 * dim, sizeof(float));
    TABLE.encode_keys(context, dim, halves, skip, keys);
    TABLE.encode_values(context, dim, halves, skip, values);
    TABLE.decode_keys(context, dim, keys, decoded);
    TABLE.decode_values(context, dim, values, decoded + 128 * dim);
    fwrite(decoded, sizeof(float), 2 * 128 * dim, stdout);

    size_t stride = dim * sizeof(float);
#ifdef PREPARED
    stride = dim / 64 * sizeof(PREPARED);
    char *prepared = calloc(count, stride);
    for (int i = 0; i < count; i++) {
        TABLE.prepare(context, dim, (const float *)queries + i * dim, prepared + i * stride);
    }
    queries = prepared;
#endif
    for (int pass = 0; pass < 2; pass++) {
        int step = pass ? 1 : count;
        float *scores = calloc(count * (128 + dim), sizeof(float)), *sums = scores + count * 128;
        for (int i = 0; i < count; i += step) {
            TABLE.score(context, dim, keys, keys, queries + i * stride, step, scores + i * 128);
            TABLE.accumulate(context, dim, values, values, weights + i * 128, step, sums + i * dim);
        }
        fwrite(scores, sizeof(float), count * (128 + dim), stdout);
    }
    return 0;
}
