// The attention loop: a tile of queries that share a KV head, against a run of cache blocks.
//
// Invariance A query meets its keys in blocks of BEE_PAGE cache indices, in order, with its
//            ancestors in their logical places. A hidden key weighs exactly zero, and a block of
//            them changes nothing, so the other queries of a tile leave no trace in a result.
#ifndef BEE_ATTEND_H
#define BEE_ATTEND_H

#include "attention.h"

enum { BEE_TILE_QUERIES = 48 };

// A softmax that has seen nothing. Its peak is finite, so that differences of peaks are too.
#define BEE_EMPTY_SOFTMAX ((bee_softmax){-1e38f, 0})

typedef struct {
    int row;         // Within the segment.
    int begin, end;  // The cache indices that it sees.
    int paged;       // The blocks that it reads from pages.
} bee_view;

typedef struct {
    const bee_floats *floats;
    bee_lane lane;
    int count;
    const float *queries;   // [count][head_dim], scaled for a softmax in base 2.
    const void *prepared;   // The same for the key codec's `score`.
    const int32_t *depths;  // Of the segment's rows.
    bool causal;
    bee_view views[BEE_TILE_QUERIES];
    bee_view any, all;  // The union of the views, and their intersection.

    float *scores, *spare;  // [count][BEE_PAGE]
    float *rows;            // [BEE_PAGE][head_dim]: a decoded page.
} bee_tile;

// Softmaxes in progress, and their weighted sums of values: [count][head_dim].
typedef struct {
    bee_softmax *softmax;
    float *sums;
} bee_partial;

// Add blocks `begin` to `end` to `partial`.
void bee_attend(const bee_tile *tile, int begin, int end, bee_partial partial);

#endif
