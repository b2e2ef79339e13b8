// Encode full pages from the window. Grid (KV heads, keys or values, pages), a thread for a token.

#include "codecs.h"

#define MOST_NOTES (int(key_codec::NOTES) > int(value_codec::NOTES) ? int(key_codec::NOTES) \
                                                                   : int(value_codec::NOTES))

struct Seal {
    int slot;
    int page;  // Its number in the sequence.
    int id;
};

struct Sealing {
    Cache cache;
    uint first_seal;
};

kernel void seal_pages(constant Sealing& args [[buffer(0)]],
                       device const Seal* seals [[buffer(1)]],
                       device const half* window [[buffer(2)]],
                       device uchar* pages [[buffer(3)]],
                       uint3 place [[threadgroup_position_in_grid]],
                       uint token [[thread_index_in_threadgroup]]) {
    threadgroup uint starts[PAGE_TOKENS];
    threadgroup float notes[MOST_NOTES];
    device const Seal* seal = seals + args.first_seal + place.z;
    device const half* head = window + window_head(args.cache, seal->slot, place.y, place.x);
    starts[token] = window_token(args.cache, seal->page * PAGE_TOKENS + int(token));
    PageTokens tokens = {head, starts, uint(seal->page == 0 ? SINK_TOKENS : 0)};
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (place.y == 0) {
        key_codec::prepare(tokens, token, notes);
    } else {
        value_codec::prepare(tokens, token, notes);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    device uchar* page = pages + page_offset(args.cache, seal->id, place.x);
    if (place.y == 0) {
        key_codec::encode(head + starts[token], notes, token, page);
    } else {
        value_codec::encode(head + starts[token], notes, token, page + args.cache.key_bytes);
    }
}
