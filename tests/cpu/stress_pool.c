// Run many small loops on a pool, with plain memory only, so that a race detector sees any flaw in
// its hand-overs. Prints how many items were done exactly once.
#include <stdio.h>
#include <unistd.h>

#include "runtime/pool.h"

enum { THREADS = 4, MOST_ITEMS = 50 };

typedef struct {
    int *marks;
    int mark;
} job;

static long by_thread[THREADS];

static void mark_items(const void *argument, int begin, int end, int thread) {
    const job *j = argument;
    for (int item = begin; item < end; item++) j->marks[item] += j->mark;
    by_thread[thread] += end - begin;
    if (j->mark % 64 == 0) usleep(50);  // Let the others in, even on one core.
}

int main(void) {
    long right = 0, total = 0;
    for (int round = 0; round < 10; round++) {
        bee_pool *pool = bee_pool_open(THREADS);
        for (int loop = 1; loop <= 1000; loop++) {
            int marks[MOST_ITEMS] = {0};
            const int count = loop % MOST_ITEMS;
            bee_pool_enter(pool, 1 + loop / 3 % THREADS, NULL, NULL);
            bee_pool_run(pool, mark_items, &(job){marks, loop}, count, 1 + loop % 7);
            bee_pool_leave(pool);
            for (int item = 0; item < count; item++) right += marks[item] == loop;
            total += count;
            if (loop % 250 == 0) usleep(round * 1000);  // Around the time that workers fall asleep.
        }
        bee_pool_close(pool);
    }
    printf("%ld %ld %ld\n", right, total, total - by_thread[0]);
    return 0;
}
