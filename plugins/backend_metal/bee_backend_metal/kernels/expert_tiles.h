// Rows that go to one expert in prefill, so that its weights are decoded once for all of them.

#define TILE_ROWS 32

struct ExpertTile {
    uint expert;
    uint count;  // 0 in the tiles that were not needed.
    uint rows[TILE_ROWS];
};
