// What the stages of an attention layer share: rows whose keys fit in the window together.
#ifndef BEE_CHUNK_H
#define BEE_CHUNK_H

#include "attend.h"

// A KV head's queries are numbered row * group + member, from the chunk's first row.
typedef struct {
    const bee_segment *segment;
    int first, count;
} bee_tile_range;

typedef struct {
    const bee_attention *op;
    const bee_step *step;
    int head_dim, first_row, rows;
    size_t head_queries;  // Of each KV head.
    float *queries;       // [head][query][channel]
    char *prepared;       // [head][query], for the key codec.
    bee_partial parts;    // [span][head][query], if the spans are shared out.
    bee_tile_range *tiles;
    int tile_count, spans;
} bee_chunk;

// heads.c: store every key and value, and make the queries ready.
void bee_start_heads(const bee_chunk *chunk);
// Write the outputs of queries that have seen all their keys.
void bee_finish_queries(const bee_chunk *chunk, const bee_tile_range *range, int head,
                        bee_partial whole);

// spans.c: share the attending out among threads.
void bee_lay_out_spans(bee_chunk *chunk, bee_arena *shared);
void bee_measure_spans(const bee_chunk *chunk, bee_arena *local);
void bee_attend_chunk(bee_chunk *chunk);

#endif
