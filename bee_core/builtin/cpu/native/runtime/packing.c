#include "packing.h"

enum { PACK_UNIT_ROWS = 64 };

typedef struct {
    volatile char *first;
    size_t page_bytes;
    bool write;
} touch_job;

static void touch_pages(const void *argument, int begin, int end, int thread) {
    const touch_job *job = argument;
    for (int page = begin; page < end; page++) {
        if (job->write) {
            job->first[page * job->page_bytes] = 0;
        } else {
            (void)job->first[page * job->page_bytes];
        }
    }
}

void bee_touch(bee_pool *pool, char *first, int count, size_t page_bytes, bool write) {
    bee_pool_run(pool, touch_pages, &(touch_job){first, page_bytes, write}, count, count);
}

typedef struct {
    const bee_matrix *first;
    const char *source;
    size_t source_bytes;
    int begin, end;
} pack_job;

static void pack_rows(const void *argument, int begin, int end, int thread) {
    const pack_job *job = argument;
    const int stop = bee_min(job->begin + end * PACK_UNIT_ROWS, job->end);
    job->first->kernels->pack(job->first, job->source, job->begin + begin * PACK_UNIT_ROWS, stop);
}

static void pack_matrices(const void *argument, int begin, int end, int thread) {
    const pack_job *job = argument;
    for (int index = job->begin + begin; index < job->begin + end; index++) {
        const bee_matrix matrix = bee_nth_matrix(*job->first, index);
        matrix.kernels->pack(&matrix, job->source + index * job->source_bytes, 0, matrix.rows);
    }
}

void bee_pack(bee_pool *pool, const bee_matrix *first, int count, const char *source,
              size_t source_bytes, int begin, int end) {
    const pack_job job = {first, source, source_bytes, begin, end};
    const int items = count > 1 ? end - begin : bee_parts(end - begin, PACK_UNIT_ROWS);
    bee_pool_run(pool, count > 1 ? pack_matrices : pack_rows, &job, items, items);
}
