// Encode full pages from the window. Grid (KV heads, keys or values, pages), a thread for a token.
//
// The page's mean leaves out the sequence's first 4 tokens, and any token with more than 16 times
// the median's sum of squares, as bee_core.page_parts.page_mean does.

#include "codecs.h"

#define OUTLIER_ENERGY 16.0f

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
    threadgroup float energies[PAGE_TOKENS];
    threadgroup float median_energy[1];
    threadgroup float mean[HEAD_DIM];
    device const Seal* seal = seals + args.first_seal + place.z;
    device const half* head = window + window_head(args.cache, seal->slot, place.y, place.x);
    int first = seal->page * PAGE_TOKENS;
    uint skip = seal->page == 0 ? SINK_TOKENS : 0;
    device const half* values = head + window_token(args.cache, first + int(token));

    float energy = 0.0f;
    for (uint c = 0; c < HEAD_DIM; c++) energy = fma(float(values[c]), float(values[c]), energy);
    energies[token] = energy;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    uint rank = 0;
    for (uint t = skip; t < PAGE_TOKENS; t++) {
        rank += energies[t] < energy || (energies[t] == energy && t < token) ? 1 : 0;
    }
    if (token >= skip && rank == (PAGE_TOKENS - skip - 1) / 2) median_energy[0] = energy;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint c = token; c < HEAD_DIM; c += PAGE_TOKENS) {
        float sum = 0.0f, count = 0.0f;
        for (uint t = skip; t < PAGE_TOKENS; t++) {
            if (energies[t] > OUTLIER_ENERGY * median_energy[0]) continue;
            sum += float(head[window_token(args.cache, first + int(t)) + c]);
            count += 1.0f;
        }
        mean[c] = float(finite_half(sum / count));
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    device uchar* page = pages + page_offset(args.cache, seal->id, place.x);
    if (place.y == 0) {
        key_codec::encode(values, mean, token, page);
    } else {
        value_codec::encode(values, mean, token, page + args.cache.key_bytes);
    }
}
