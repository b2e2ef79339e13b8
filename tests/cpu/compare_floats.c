// Compare the float kernels named SUBJECT with the portable ones, which the conformance suite
// judges against NumPy, and with themselves at any number of queries. Prints how many it compared.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/floats/floats.h"

enum { ROOM = BEE_PAGE * 256 + 64, MOST_QUERIES = 13 };

static const bee_floats *const tables[] = {&SUBJECT, &bee_floats_portable};
static float x[ROOM], y[ROOM], outs[2][ROOM];
static uint16_t halves[ROOM];
static int comparisons;

static void compare(const char *what, int size, int floats, float tolerance) {
    for (int i = 0; i < floats; i++) {
        const float got = outs[0][i], wanted = outs[1][i];
        if (fabsf(got - wanted) <= tolerance * (1 + fabsf(wanted))) continue;
        fprintf(stderr, "%s at size %d: element %d is %g, not %g\n", what, size, i, got, wanted);
        exit(1);
    }
    comparisons++;
}

// Run statements on each table `f`, with `out` holding y. Floats past the result are compared too.
#define BOTH(size, floats, ...)                                       \
    for (int table = 0; table < 2; table++) {                         \
        const bee_floats *f = tables[table];                          \
        float *out = outs[table];                                     \
        memcpy(out, y, ((floats) + 32) * sizeof(float));              \
        __VA_ARGS__;                                                  \
        if (table) compare(#__VA_ARGS__, size, (floats) + 32, 1e-4f); \
    }

static void check_rows(int n) {
    const float *taps[] = {x, x + 301, x + 77};
    uint16_t rounded[ROOM];
    BOTH(n, 1, out[0] = f->dot(x, y, n));
    BOTH(n, n, f->scale_add(x, 0.3f, out, out, n));
    BOTH(n, n, f->multiply(x, out, out, n));
    BOTH(n, n, f->convolve(taps, y, 500, 3, out, n));
    BOTH(n, n, out[0] = NAN, out[n - 1] = -INFINITY, f->make_finite(out, 1.5f, n));
    BOTH(n, n, f->to_halves(x, rounded, n), f->to_floats(rounded, out, n));
    for (int flag = 0; flag < 2; flag++) {
        BOTH(n, n, f->norm(x, y, 1e-5f, flag, out, n));
        BOTH(n, n, f->rotate(out, x, n / 2, flag));
    }
    for (int kind = BEE_SILU; kind <= BEE_SIGMOID; kind++) {
        BOTH(n, n, out[0] = -200, out[1] = 200, f->activate(kind, out, x, out, n));
    }
    if (!(n & (n - 1))) BOTH(n, 2 * n, f->hadamard(out, x, y, n, 2 * n));
    BOTH(n, 2 * BEE_STRIP, f->recall(x, y, y + n, n, out, out + BEE_STRIP));
    BOTH(n, n * BEE_STRIP, f->remember(out, 0.9f, x, x + n, n, out));
}

// Softmax attention to tokens 16 to 100, on top of what `sums` holds.
static void attend(const bee_floats *f, int head_dim, const float *queries, int count,
                   float *sums) {
    float scores[MOST_QUERIES * BEE_PAGE];
    bee_softmax softmax[MOST_QUERIES];
    f->score(halves, halves, head_dim, 16, 100, queries, count, scores);
    for (int q = 0; q < count; q++) {
        softmax[q] = (bee_softmax){8, 1};
        for (int token = 100; token < 112; token++) scores[q * BEE_PAGE + token] = -INFINITY;
    }
    f->weigh(scores, 16, 112, count, softmax, sums, head_dim);
    f->accumulate(halves + 1, halves, head_dim, 16, 112, scores, count, sums);
    for (int q = 0; q < count; q++) sums[q * head_dim] = softmax[q].total;
}

static void check_attention(int n, int count) {
    BOTH(n, count * BEE_PAGE, f->score_rows(x, n, 4, y, count, out));
    BOTH(n, count * n, f->accumulate_rows(x, n, 9, y, count, out));
    BOTH(n, count * n, attend(f, n, x, count, out));
    memcpy(outs[1], y, count * n * sizeof(float));
    for (int q = 0; q < count; q++) attend(&SUBJECT, n, x + q * n, 1, outs[1] + q * n);
    compare("queries together and alone", n, count * n, 0);
}

int main(void) {
    for (int i = 0; i < ROOM; i++) {
        x[i] = 4.0f * rand() / (float)RAND_MAX - 2;
        y[i] = 2.0f * rand() / (float)RAND_MAX - 1;
    }
    bee_floats_portable.to_halves(y, halves, ROOM);
    for (int n = 2; n <= 256; n += n < 40 ? 1 : 8) check_rows(n);
    for (const int *size = (const int[]){6, 64, 72, 128, 210, 256, 0}; *size; size++) {
        for (int count = 1; count <= MOST_QUERIES; count++) check_attention(*size, count);
    }
    printf("%d\n", comparisons);
    return 0;
}
