// A pool of threads that share loops with the thread that calls it.
//
// Sharing  Each thread starts with a contiguous share of a loop and takes pieces from its front,
//          so that it streams through memory. One that runs out takes from the back of another's.
//          Nobody waits for a thread that holds no piece: on a busy machine the caller may do
//          the whole loop.
// Idling   A worker spins for microseconds, yields its core for a few milliseconds, then sleeps.
#ifndef BEE_POOL_H
#define BEE_POOL_H

#include <stdbool.h>
#include <stdint.h>

typedef struct bee_pool bee_pool;

// Do items `begin` to `end`. The caller is thread 0.
typedef void bee_task(const void *job, int begin, int end, int thread);

// Asked on the caller's thread about every 50 ms. Non-zero abandons the rest of the session.
typedef int bee_interrupted(void *context);

// NULL if the system refuses the threads.
bee_pool *bee_pool_open(int threads);
void bee_pool_close(bee_pool *pool);

// Loops run inside a session, which has the pool to itself. `interrupted` may be NULL.
void bee_pool_enter(bee_pool *pool, int threads, bee_interrupted *interrupted, void *context);
// Returns false if the session was abandoned.
bool bee_pool_leave(bee_pool *pool);

int bee_pool_threads(const bee_pool *pool);
bool bee_pool_abandoned(const bee_pool *pool);

// Run items 0 to `count`, in pieces of at most `longest`, and wait for them all.
void bee_pool_run(bee_pool *pool, bee_task *task, const void *job, int count, int longest);

// The same for items that each touch `floats` floats, where a little work is not worth sharing.
void bee_pool_run_light(bee_pool *pool, bee_task *task, const void *job, int count, int floats);

uint64_t bee_nanoseconds(void);

#endif
