// A batch, as tables.py writes it. `lists` holds paths down draft trees.

#define CHAIN (-1)

struct Segment {
    int slot;
    int start;  // Committed tokens.
    int first_row;
    int count;
};

struct Row {
    int segment;
    int depth;
    int path;  // Where a path through this row is in `lists`, or CHAIN.
};

// The row at `depth` on a path, counted from the segment's first.
inline int on_path(device const int* lists, int path, int depth) {
    return path == CHAIN ? depth : lists[path + depth];
}
