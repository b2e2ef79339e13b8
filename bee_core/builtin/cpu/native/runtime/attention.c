// An attention layer: store the batch's keys and values, seal pages, then attend. The window is
// shorter than a prefill batch, which therefore passes through it in chunks.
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
    bee_cache_seal(op->cache, op->layer, &step);
    bee_attend_chunk(&chunk);
}

static void run(const void *argument, bee_step *step) {
    const bee_attention *op = argument;
    const bee_cache *cache = op->cache;
    const bee_segment *whole = step->batch->segments;
    if (!cache->paged || !op->causal || step->batch->segment_count > 1 || whole->parents) {
        run_chunk(op, *step);
        return;
    }
    bee_segment chunk = *whole;
    bee_batch batch = *step->batch;
    bee_step part = *step;
    batch.segments = &chunk;
    part.batch = &batch;
    for (const int end = whole->start + whole->count; chunk.start < end;) {
        int oldest = bee_paged(cache, chunk.start);  // The first block that must stay.
        if (chunk.seal_begin < whole->seal_end) {
            oldest = bee_min(oldest, chunk.seal_begin / cache->layers);
        }
        const int stop = bee_min(end, (oldest + cache->blocks) * BEE_PAGE);
        part.rows = chunk.count = stop - chunk.start;
        chunk.seal_end = bee_min(whole->seal_end, stop / BEE_PAGE * cache->layers);
        run_chunk(op, part);
        chunk.seal_begin = bee_max(chunk.seal_begin, chunk.seal_end);
        chunk.first_row += chunk.count;
        chunk.start = stop;
    }
}

static void commit(const void *argument, bee_step *step) {
    const bee_attention *op = argument;
    bee_cache_commit(op->cache, op->layer, step);
}

const bee_op_type bee_attention_type = {
    .name = "attention", .run = run, .measure = measure, .commit = commit};
