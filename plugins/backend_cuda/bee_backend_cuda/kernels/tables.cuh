// What the host says about one pass; tables.py writes it. A graph's launches stay the same from
// step to step, because positions, page ids and trees are all in here.
//
// `lists` holds paths and page ids. A path lists rows of a segment from its row 0 down.
#pragma once

#include "common.cuh"

constexpr int CHAIN = -1;

// Which row of its segment a path has at `depth`.
DEVICE int on_path(const int *lists, int path, int depth) {
    return path == CHAIN ? depth : lists[path + depth];
}

struct Row {
    int slot;
    int start;      // The segment's committed tokens.
    int first_row;  // The segment's first row in the batch.
    int count;      // The segment's rows.
    int pages;      // Where the sequence's page ids are in `lists`: one run for each cache group,
    int page_count;  // each of so many.
    int depth;
    int path;  // Where a path through this row is in `lists`, or CHAIN.
    int coordinates[3];

    DEVICE int index() const { return start + depth; }
};

// Consecutive rows that attend together.
struct QueryTile {
    int first_row, rows;
};

// One run of the recurrence, from the slot's committed state down a path.
struct Walk {
    int slot, start, first_row, path, length;
    int first_output;  // Rows above this depth are another walk's to write.
    int keep;          // Whether the end becomes the committed state.
};

// One page to encode, in the layers from `first_layer` up to `stop_layer`.
struct Seal {
    int slot, page, id, first_layer, stop_layer;
};
