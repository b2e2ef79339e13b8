// An attention layer: store the batch's keys and values, seal pages, then attend. The window is
// shorter than a prompt, which therefore passes through it in chunks.
#include "chunk.h"

static bee_chunk lay_out(const bee_attention *op, int rows, bee_arena *shared) {
    const bee_cache *cache = op->cache;
    bee_chunk chunk = {.op = op, .head_dim = cache->head_dim, .rows = rows};
    chunk.head_queries = (size_t)rows * op->group;
    const size_t queries = chunk.head_queries * cache->heads;
    chunk.queries = bee_take(shared, queries * cache->head_dim, sizeof(float));
    chunk.prepared = bee_take(shared, queries, cache->codecs[BEE_KEYS].query_bytes);
    bee_lay_out_spans(&chunk, shared);
    return chunk;
}

static void measure(const void *op, int rows, bee_arena *shared, bee_arena *local) {
    const bee_chunk chunk = lay_out(op, rows, shared);
    bee_measure_spans(&chunk, local);
    bee_cache_measure_seal(chunk.op->cache, local);
}

static void run_chunk(const bee_attention *op, bee_step step) {
    bee_chunk chunk = lay_out(op, step.rows, &step.shared);
    chunk.step = &step;
    chunk.first_row = step.batch->segments->first_row;
    bee_start_heads(&chunk);
    if (op->store) bee_cache_seal(op->cache, op->layer, op->program_layer, &step);
    bee_attend_chunk(&chunk);
}

static void run_prompt(const bee_attention *op, const bee_segment *whole, bee_step step) {
    const bee_cache *cache = op->cache;
    bee_segment chunk = *whole;
    bee_batch batch = *step.batch;
    batch.segments = &chunk;
    batch.segment_count = 1;
    step.batch = &batch;
    for (const int end = whole->start + whole->count; chunk.start < end;) {
        int oldest = bee_paged(cache, chunk.start);  // The first block that must stay.
        if (chunk.seal_begin < whole->seal_end) {
            oldest = bee_min(oldest, chunk.seal_begin / cache->program_layers);
        }
        const int stop = bee_min(end, (oldest + cache->blocks) * BEE_PAGE);
        step.rows = chunk.count = stop - chunk.start;
        chunk.seal_end = bee_min(whole->seal_end, stop / BEE_PAGE * cache->program_layers);
        run_chunk(op, step);
        chunk.seal_begin = bee_max(chunk.seal_begin, chunk.seal_end);
        chunk.first_row += chunk.count;
        chunk.start = stop;
    }
}

static void run(const void *argument, bee_step *step) {
    const bee_attention *op = argument;
    bee_batch batch = *step->batch;
    bee_step together = *step;
    together.batch = &batch;
    while (op->cache->in_chunks && batch.segment_count &&
           batch.segments[batch.segment_count - 1].prompt) {
        const bee_segment *prompt = &batch.segments[--batch.segment_count];
        run_prompt(op, prompt, *step);
        together.rows -= prompt->count;
    }
    if (batch.segment_count) run_chunk(op, together);
}

static void commit(const void *argument, bee_step *step) {
    const bee_attention *op = argument;
    if (op->store) bee_cache_commit(op->cache, op->layer, step);
}

const bee_op_type bee_attention_type = {
    .name = "attention", .run = run, .measure = measure, .commit = commit};
