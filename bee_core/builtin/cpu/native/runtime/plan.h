// A plan is a list of ops. One call runs a whole batch through it, or commits its drafts.
//
// Values   Each is a float matrix at a fixed address, chosen when the plan is compiled.
// Scratch  An op takes what else it needs from two arenas: one shared, and one for each thread.
//          It states its needs by laying itself out, with the same code, in arenas without memory.
// Caller   Checks a batch against the limits: nothing here does.
#ifndef BEE_PLAN_H
#define BEE_PLAN_H

#include "floats/floats.h"
#include "pool.h"

typedef struct {
    float *data;  // [rows][width]; NULL for an input that is left out.
    int width;
} bee_value;

// See Segment in contracts/batch.py.
typedef struct {
    int slot, start, count;
    int first_row;           // Within the batch.
    const int32_t *parents;  // NULL for rows that commit as they run.
    bool branches;           // Whether `parents` are more than a chain.
    bool prompt;             // It may be longer than a draft. Such segments come last.
    const int32_t *pages;
    int seal_begin, seal_end;
    const int32_t *path;  // The rows that a commit keeps.
    int path_length;
} bee_segment;

typedef struct {
    int rows, wanted_rows, segment_count;
    const bee_segment *segments;
    const int32_t *tokens, *coordinates, *wanted;
    const int32_t *depths, *owners;  // Each row's depth in its segment, and that segment's index.
} bee_batch;

typedef struct {
    char *base;
    size_t used;
} bee_arena;

// What an op runs with.
typedef struct {
    bee_pool *pool;
    const bee_floats *floats;
    const bee_batch *batch;
    int rows;  // The batch's, or only the wanted ones.
    bee_arena shared;
    char *local;  // Thread t's arena begins at local + t * local_bytes.
    size_t local_bytes;
} bee_step;

typedef struct {
    const char *name;
    void (*run)(const void *op, bee_step *step);
    // Take the most that a batch of `rows` rows could. NULL if that is nothing.
    void (*measure)(const void *op, int rows, bee_arena *shared, bee_arena *local);
    // Keep each segment's path. NULL for an op without state.
    void (*commit)(const void *op, bee_step *step);
} bee_op_type;

typedef struct {
    const bee_op_type *type;
    void *op;
    bool selected;         // It sees only the wanted rows.
    uint64_t nanoseconds;  // Spent in it so far.
} bee_instruction;

// Both run inside a session of `step`'s pool.
void bee_plan_run(bee_instruction *plan, int length, const bee_step *step);
void bee_plan_commit(bee_instruction *plan, int length, const bee_step *step);

static inline int bee_min(int a, int b) { return a < b ? a : b; }
static inline int bee_max(int a, int b) { return a > b ? a : b; }
static inline int bee_parts(int whole, int part) { return (whole + part - 1) / part; }

static inline float *bee_row(bee_value value, size_t row) { return value.data + row * value.width; }

// Memory aligned to 64 bytes, or NULL from an arena that only measures.
static inline void *bee_take(bee_arena *arena, size_t count, size_t size) {
    void *taken = arena->base ? arena->base + arena->used : NULL;
    arena->used += (count * size + 63) / 64 * 64;
    return taken;
}

static inline bee_arena bee_local(const bee_step *step, int thread) {
    return (bee_arena){step->local + thread * step->local_bytes, 0};
}

#endif
