#include "attend.h"

#include <math.h>
#include <string.h>

// One block as one source holds it. Where a tile's queries disagree on the source, the block is
// read twice, and each reading is hidden from the queries of the other.
typedef struct {
    const bee_tile *tile;
    bee_partial partial;
    int block;
    bool from_page;
    int begin, end;  // The tokens that any query sees.
    int head_dim;
} reading;

static int clamp_token(int token) { return bee_min(bee_max(token, 0), BEE_PAGE); }

static const void *locate(const bee_lane *lane, int block, bool from_page, bee_side side) {
    return from_page ? (const void *)bee_page(lane, block, side) : bee_window(lane, block, side);
}

// What this thread will most likely read next: the following block, or the next head's first.
static const void *ahead(const reading *r, bee_side side) {
    const bee_tile *tile = r->tile;
    bee_lane lane = tile->lane;
    int block = r->block + 1;
    if (block * BEE_PAGE >= tile->any.end) {
        block = tile->any.begin / BEE_PAGE;
        lane.head = (lane.head + 1) % lane.cache->heads;
    }
    return locate(&lane, block, block < tile->any.paged, side);
}

static const float *sink_rows(const reading *r, bee_side side) {
    const bee_tile *tile = r->tile;
    tile->floats->to_floats(bee_sinks(&tile->lane, side), tile->rows, BEE_SINKS * r->head_dim);
    return tile->rows;
}

static void score_encoded(const reading *r, const bee_codec *codec) {
    const bee_tile *tile = r->tile;
    const uint8_t *page = bee_page(&tile->lane, r->block, BEE_KEYS);
    if (codec->score) {
        codec->score(codec->context, r->head_dim, page, ahead(r, BEE_KEYS), tile->prepared,
                     tile->count, tile->scores);
    } else {
        codec->decode(codec->context, r->head_dim, page, tile->rows);
        tile->floats->score_rows(tile->rows, r->head_dim, BEE_PAGE, tile->queries, tile->count,
                                 tile->scores);
    }
    if (r->block == 0) {
        tile->floats->score_rows(sink_rows(r, BEE_KEYS), r->head_dim, BEE_SINKS, tile->queries,
                                 tile->count, tile->scores);
    }
}

static void accumulate_encoded(const reading *r, const bee_codec *codec) {
    const bee_tile *tile = r->tile;
    const uint8_t *page = bee_page(&tile->lane, r->block, BEE_VALUES);
    if (r->block == 0) {
        tile->floats->accumulate_rows(sink_rows(r, BEE_VALUES), r->head_dim, BEE_SINKS,
                                      tile->scores, tile->count, r->partial.sums);
        for (int q = 0; q < tile->count; q++) {
            memset(tile->scores + q * BEE_PAGE, 0, BEE_SINKS * sizeof(float));
        }
    }
    if (codec->accumulate) {
        codec->accumulate(codec->context, r->head_dim, page, ahead(r, BEE_VALUES), tile->scores,
                          tile->count, r->partial.sums);
    } else {
        codec->decode(codec->context, r->head_dim, page, tile->rows);
        tile->floats->accumulate_rows(tile->rows, r->head_dim, BEE_PAGE, tile->scores, tile->count,
                                      r->partial.sums);
    }
}

// Multiply by tokens `begin` to `end` of a block of halves: this reading's, or a later one.
static void multiply_halves(const reading *r, bee_side side, int block, int begin, int end,
                            float *scores) {
    const bee_tile *tile = r->tile;
    const uint16_t *halves = locate(&tile->lane, block, r->from_page, side);
    if (side == BEE_KEYS) {
        tile->floats->score(halves, ahead(r, side), r->head_dim, begin, end, tile->queries,
                            tile->count, scores);
    } else {
        tile->floats->accumulate(halves, ahead(r, side), r->head_dim, begin, end, scores,
                                 tile->count, r->partial.sums);
    }
}

// Copy scores from where a query's ancestors are stored, in block `stored`, to their logical places
// in this reading's block; or copy weights the other way.
static void follow_ancestors(const reading *r, bee_side side, int stored) {
    const bee_tile *tile = r->tile;
    const bee_segment *segment = tile->lane.segment;
    for (int q = 0; q < tile->count; q++) {
        float *logical = tile->scores + q * BEE_PAGE, *physical = tile->spare + q * BEE_PAGE;
        for (int row = tile->views[q].row; row >= 0; row = segment->parents[row]) {
            const int at = segment->start + row - stored * BEE_PAGE;
            const int place = segment->start + tile->depths[row] - r->block * BEE_PAGE;
            if (at < 0 || at >= BEE_PAGE || place < r->begin || place >= r->end) continue;
            if (side == BEE_KEYS) {
                logical[place] = physical[at];
            } else {
                physical[at] = logical[place];
            }
        }
    }
}

// A tree's rows are stored in row order, and so are any row's ancestors. Summing over all the rows,
// with weight zero for the others, therefore does exactly what a chain would.
static void multiply_tree(const reading *r, bee_side side) {
    const bee_tile *tile = r->tile;
    const int start = tile->lane.segment->start;
    const int stop = start + tile->views[tile->count - 1].row + 1;
    const int committed = bee_min(start - r->block * BEE_PAGE, r->end);
    if (committed > r->begin) multiply_halves(r, side, r->block, r->begin, committed, tile->scores);
    for (int stored = r->block; stored * BEE_PAGE < stop; stored++) {
        if (side == BEE_VALUES) {
            memset(tile->spare, 0, tile->count * BEE_PAGE * sizeof(float));
            follow_ancestors(r, side, stored);
        }
        multiply_halves(r, side, stored, clamp_token(start - stored * BEE_PAGE),
                        clamp_token(stop - stored * BEE_PAGE), tile->spare);
        if (side == BEE_KEYS) follow_ancestors(r, side, stored);
    }
}

static bool holds_branches(const reading *r) {
    const bee_segment *segment = r->tile->lane.segment;
    return segment->branches && r->block * BEE_PAGE + r->end > segment->start;
}

static void multiply(const reading *r, bee_side side) {
    const bee_tile *tile = r->tile;
    const bee_codec *codec = &tile->lane.cache->codecs[side];
    if (r->from_page && codec->encode) {
        (side == BEE_KEYS ? score_encoded : accumulate_encoded)(r, codec);
    } else if (tile->causal && holds_branches(r)) {
        multiply_tree(r, side);
    } else {
        multiply_halves(r, side, r->block, r->begin, r->end, tile->scores);
    }
}

// Hide from each query what it does not see of tokens `begin` to `end`.
static void mask(const reading *r, int begin, int end) {
    const bee_tile *tile = r->tile;
    const int first = r->block * BEE_PAGE;
    const bool agreed = r->block < tile->all.paged || r->block >= tile->any.paged;
    if (agreed && tile->all.begin <= first + begin && tile->all.end >= first + end) return;
    for (int q = 0; q < tile->count; q++) {
        const bee_view *view = &tile->views[q];
        const bool reads = (r->block < view->paged) == r->from_page;
        const int from = reads ? bee_min(view->begin - first, end) : end;
        float *scores = tile->scores + q * BEE_PAGE;
        for (int token = begin; token < from; token++) scores[token] = -INFINITY;
        for (int token = bee_max(view->end - first, begin); token < end; token++) {
            scores[token] = -INFINITY;
        }
    }
}

// Queries that look both ways read a tree's rows where they are stored, but a sliding window still
// goes by each row's cache index.
static void mask_shallow_rows(const reading *r) {
    const bee_tile *tile = r->tile;
    const bee_segment *segment = tile->lane.segment;
    const int first_row = r->block * BEE_PAGE - segment->start;
    for (int token = bee_max(-first_row, 0); token < r->end; token++) {
        const int index = segment->start + tile->depths[first_row + token];
        for (int q = 0; q < tile->count; q++) {
            if (index < tile->views[q].begin) tile->scores[q * BEE_PAGE + token] = -INFINITY;
        }
    }
}

static void read_block(const bee_tile *tile, int block, bool from_page, bee_partial partial) {
    reading r = {tile, partial, block, from_page, 0, BEE_PAGE, tile->lane.cache->head_dim};
    if (!from_page) {
        r.begin = clamp_token(tile->any.begin - block * BEE_PAGE);
        r.end = clamp_token(tile->any.end - block * BEE_PAGE);
    }
    const int begin = r.begin / BEE_KEY_GROUP * BEE_KEY_GROUP;
    const int end = bee_parts(r.end, BEE_KEY_GROUP) * BEE_KEY_GROUP;
    multiply(&r, BEE_KEYS);
    mask(&r, begin, end);
    if (!tile->causal && holds_branches(&r)) mask_shallow_rows(&r);
    tile->floats->weigh(tile->scores, begin, end, tile->count, partial.softmax, partial.sums,
                        r.head_dim);
    multiply(&r, BEE_VALUES);
}

void bee_attend(const bee_tile *tile, int begin, int end, bee_partial partial) {
    end = bee_min(end, bee_parts(tile->any.end, BEE_PAGE));
    for (int block = bee_max(begin, tile->any.begin / BEE_PAGE); block < end; block++) {
        if (block < tile->any.paged) read_block(tile, block, true, partial);
        if (block >= tile->all.paged) read_block(tile, block, false, partial);
    }
}
