#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

enum {
    LINE = 128,    // Apple's cache line, and the pair of lines that x86 fetches.
    SPINS = 2048,  // Some 50 microseconds: longer than most gaps within a step.
    SLEEP_AFTER_NS = 3 * 1000 * 1000,
    POLL_EVERY_NS = 50 * 1000 * 1000,
    STACK_BYTES = 8 << 20,
    WORTH_SHARING_FLOATS = 8 * 1024,
};

typedef struct {
    // The items of this thread's share that nobody has taken: the end above, the begin below.
    _Alignas(LINE) _Atomic uint64_t share;
    _Alignas(LINE) atomic_bool asleep;
    pthread_cond_t wake;
    pthread_t handle;
    bee_pool *pool;
    int index;
} member;

struct bee_pool {
    // The loop. A thread reads it only while it holds a piece, when it cannot change.
    _Alignas(LINE) bee_task *task;
    const void *job;
    atomic_int longest, active;
    atomic_uint loops;
    atomic_bool closing, abandoned;
    _Alignas(LINE) atomic_int unfinished;

    _Alignas(LINE) pthread_mutex_t session, sleeping;
    bee_interrupted *interrupted;
    void *context;
    uint64_t next_poll;
    unsigned float_mode;
    pid_t process;
    int size;
    member members[];
};

uint64_t bee_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// Denormal results cost x86 over a hundred cycles each, and a softmax makes many.
static unsigned flush_denormals(void) {
#if defined(__x86_64__)
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON);
    return mode;
#else
    return 0;
#endif
}

static void restore_float_mode(unsigned mode) {
#if defined(__x86_64__)
    _mm_setcsr(mode);
#else
    (void)mode;
#endif
}

static void wait_a_moment(int attempt) {
    if (attempt >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static uint64_t pack_range(int begin, int end) { return (uint64_t)end << 32 | (uint32_t)begin; }

// Take half of what is left of a share: pieces shrink as the loop ends, so threads end together.
static bool take(bee_pool *pool, member *from, bool own, int *begin, int *end) {
    uint64_t share = atomic_load(&from->share), rest;
    do {
        const int first = (int)(uint32_t)share, last = (int)(share >> 32);
        if (first == last) return false;
        const int half = (last - first + 1) / 2, longest = atomic_load(&pool->longest);
        const int length = half < longest ? half : longest;
        *begin = own ? first : last - length;
        *end = *begin + length;
        rest = own ? pack_range(*end, last) : pack_range(first, *begin);
    } while (!atomic_compare_exchange_weak(&from->share, &share, rest));
    return true;
}

static void poll_caller(bee_pool *pool) {
    if (!pool->interrupted || bee_nanoseconds() < pool->next_poll) return;
    if (pool->interrupted(pool->context)) atomic_store(&pool->abandoned, true);
    pool->next_poll = bee_nanoseconds() + POLL_EVERY_NS;
}

static void run_piece(bee_pool *pool, int begin, int end, int thread) {
    // A worker that came late may have sized its piece for the loop before.
    const int longest = atomic_load(&pool->longest);
    while (begin < end && !atomic_load(&pool->abandoned)) {
        const int stop = end - begin < longest ? end : begin + longest;
        pool->task(pool->job, begin, stop, thread);
        begin = stop;
        if (thread == 0) poll_caller(pool);
    }
}

static void work(bee_pool *pool, int thread) {
    const int active = atomic_load(&pool->active);
    int done = 0, begin, end;
    for (int turn = 0; turn < active; turn++) {
        member *from = &pool->members[(thread + turn) % active];
        while (take(pool, from, turn == 0, &begin, &end)) {
            run_piece(pool, begin, end, thread);
            done += end - begin;
        }
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static bool is_called(const member *self, unsigned seen) {
    bee_pool *pool = self->pool;
    const bool has_work =
        atomic_load(&pool->loops) != seen && self->index < atomic_load(&pool->active);
    return has_work || atomic_load(&pool->closing);
}

static void sleep_until_called(member *self, unsigned seen) {
    pthread_mutex_lock(&self->pool->sleeping);
    for (;;) {
        atomic_store(&self->asleep, true);
        if (is_called(self, seen)) break;
        pthread_cond_wait(&self->wake, &self->pool->sleeping);
    }
    atomic_store(&self->asleep, false);
    pthread_mutex_unlock(&self->pool->sleeping);
}

static void wake_workers(bee_pool *pool, int threads) {
    for (member *worker = pool->members + 1; worker < pool->members + threads; worker++) {
        if (!atomic_load(&worker->asleep) || !atomic_exchange(&worker->asleep, false)) continue;
        pthread_mutex_lock(&pool->sleeping);
        pthread_cond_signal(&worker->wake);
        pthread_mutex_unlock(&pool->sleeping);
    }
}

static void *serve(void *argument) {
    member *self = argument;
    flush_denormals();
#if defined(__APPLE__)
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INTERACTIVE, 0);  // Performance cores.
#endif
    for (unsigned seen = 0; !atomic_load(&self->pool->closing);) {
        uint64_t bedtime = 0;
        for (int attempt = 0; !is_called(self, seen); attempt++) {
            if (attempt == SPINS) bedtime = bee_nanoseconds() + SLEEP_AFTER_NS;
            if (attempt > SPINS && bee_nanoseconds() > bedtime) {
                sleep_until_called(self, seen);
            } else {
                wait_a_moment(attempt);
            }
        }
        seen = atomic_load(&self->pool->loops);
        work(self->pool, self->index);
    }
    return NULL;
}

bee_pool *bee_pool_open(int threads) {
    const size_t bytes = sizeof(bee_pool) + threads * sizeof(member);
    bee_pool *pool = aligned_alloc(LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->process = getpid();
    pthread_mutex_init(&pool->session, NULL);
    pthread_mutex_init(&pool->sleeping, NULL);

    // Workers inherit a full mask, so that signals reach the threads that handle them.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (pool->size = 1; pool->size < threads; pool->size++) {
        member *worker = &pool->members[pool->size];
        worker->pool = pool;
        worker->index = pool->size;
        pthread_cond_init(&worker->wake, NULL);
        if (pthread_create(&worker->handle, &attributes, serve, worker)) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->size == threads) return pool;
    bee_pool_close(pool);
    return NULL;
}

void bee_pool_close(bee_pool *pool) {
    if (pool->process != getpid()) {  // A fork's child has none of the workers to wait for.
        free(pool);
        return;
    }
    atomic_store(&pool->closing, true);
    wake_workers(pool, pool->size);
    for (member *worker = pool->members + 1; worker < pool->members + pool->size; worker++) {
        pthread_join(worker->handle, NULL);
        pthread_cond_destroy(&worker->wake);
    }
    pthread_mutex_destroy(&pool->session);
    pthread_mutex_destroy(&pool->sleeping);
    free(pool);
}

void bee_pool_enter(bee_pool *pool, int threads, bee_interrupted *interrupted, void *context) {
    pthread_mutex_lock(&pool->session);
    atomic_store(&pool->active, threads < pool->size ? threads : pool->size);
    atomic_store(&pool->abandoned, false);
    pool->interrupted = interrupted;
    pool->context = context;
    pool->next_poll = bee_nanoseconds() + POLL_EVERY_NS;
    pool->float_mode = flush_denormals();
}

bool bee_pool_leave(bee_pool *pool) {
    const bool finished = !atomic_load(&pool->abandoned);
    restore_float_mode(pool->float_mode);
    pthread_mutex_unlock(&pool->session);
    return finished;
}

int bee_pool_threads(const bee_pool *pool) { return atomic_load(&pool->active); }

bool bee_pool_abandoned(const bee_pool *pool) { return atomic_load(&pool->abandoned); }

void bee_pool_run(bee_pool *pool, bee_task *task, const void *job, int count, int longest) {
    if (count == 0 || atomic_load(&pool->abandoned)) return;
    const int active = atomic_load(&pool->active);
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->longest, longest, memory_order_relaxed);
    if (active == 1 || count == 1) {
        run_piece(pool, 0, count, 0);
        return;
    }
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int64_t thread = 0; thread < active; thread++) {
        const uint64_t share = pack_range(count * thread / active, count * (thread + 1) / active);
        atomic_store_explicit(&pool->members[thread].share, share, memory_order_release);
    }
    atomic_fetch_add(&pool->loops, 1);
    wake_workers(pool, active);
    work(pool, 0);
    for (int attempt = 0; atomic_load(&pool->unfinished); attempt += attempt < SPINS) {
        wait_a_moment(attempt);
    }
}

void bee_pool_run_light(bee_pool *pool, bee_task *task, const void *job, int count, int floats) {
    if ((int64_t)count * floats >= WORTH_SHARING_FLOATS) {
        bee_pool_run(pool, task, job, count, count);
    } else if (count && !atomic_load(&pool->abandoned)) {
        task(job, 0, count, 0);
    }
}
