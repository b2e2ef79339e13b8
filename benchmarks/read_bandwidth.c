// How fast some threads can read memory. Usage: read_bandwidth THREADS. Prints bytes per second.
//
// A core draws more through several streams than through one, and more again with a prefetch, so
// this tries each mix and reports the best: a ceiling, not what a plain loop gets.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { TOTAL_BYTES = 1 << 30, HUGE_PAGE = 2 << 20, LINE = 64, MAX_THREADS = 256, ROUNDS = 3 };

typedef struct {
    const uint8_t *start;
    size_t bytes, streams, lead;
    uint64_t sum;
} share;

static void *read_share(void *argument) {
    share *work = argument;
    // Not a power of two apart, or the streams would fight over cache sets.
    const size_t length = work->bytes / work->streams / LINE * LINE - 199 * LINE;
    uint64_t sum = 0;
    for (size_t offset = 0; offset < length; offset += LINE) {
        for (size_t stream = 0; stream < work->streams; stream++) {
            const uint8_t *line = work->start + stream * length + offset;
            if (work->lead) __builtin_prefetch(line + work->lead);
            sum += *line;
        }
    }
    work->sum = sum;
    return NULL;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static double rate(const uint8_t *memory, int threads, size_t streams, size_t lead) {
    pthread_t ids[MAX_THREADS];
    share shares[MAX_THREADS];
    const size_t bytes = TOTAL_BYTES / threads;
    const double began = seconds();
    for (int i = 0; i < threads; i++) {
        shares[i] = (share){memory + i * bytes, bytes, streams, lead, 0};
        if (i < threads - 1) pthread_create(&ids[i], NULL, read_share, &shares[i]);
    }
    read_share(&shares[threads - 1]);
    uint64_t lines = shares[threads - 1].sum;  // Every byte is 1.
    for (int i = 0; i < threads - 1; i++) {
        pthread_join(ids[i], NULL);
        lines += shares[i].sum;
    }
    return (double)lines * LINE / (seconds() - began);
}

int main(int count, char **arguments) {
    const int threads = count == 2 ? atoi(arguments[1]) : 0;
    uint8_t *memory = aligned_alloc(HUGE_PAGE, TOTAL_BYTES);
    if (threads < 1 || threads > MAX_THREADS || !memory) {
        fprintf(stderr, "This needs 1 to %d threads, and 1 GiB of memory.\n", MAX_THREADS);
        return 2;
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, TOTAL_BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, TOTAL_BYTES);
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t streams = 1; streams <= 8; streams *= 2) {
            for (size_t lead = 0; lead <= 1024; lead += 512) {
                const double measured = rate(memory, threads, streams, lead);
                if (measured > best) best = measured;
            }
        }
    }
    printf("%.0f\n", best);
    return 0;
}
