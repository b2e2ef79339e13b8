// Routing. A visit is one token at one of its experts: visit = row * top_k + rank.

#include "common.h"
#include "expert_tiles.h"

#define GATHER_THREADS 256

struct Routing {
    uint experts;
    uint top_k;  // At most 32.
    uint sigmoid;
    uint has_biases;
    uint has_scales;
};

// What experts are chosen by. NaN counts as lowest, so that every route is in range.
inline float merit(constant Routing& args, device const float* logits, device const float* biases,
                   uint expert) {
    float score = args.sigmoid != 0 ? logistic(logits[expert]) : logits[expert];
    if (args.has_biases != 0) score += biases[expert];
    return score > LOWEST ? score : LOWEST;
}

// A row's best experts, ties to the lower, and their shares. Grid (rows), 32 threads.
// Lane r keeps the expert of rank r.
kernel void route(constant Routing& args [[buffer(0)]],
                  device const float* logits [[buffer(1)]],
                  device const float* biases [[buffer(2)]],
                  device const float* scales [[buffer(3)]],
                  device uint* routes [[buffer(4)]],
                  device float* shares [[buffer(5)]],
                  uint3 place [[threadgroup_position_in_grid]],
                  uint lane [[thread_index_in_simdgroup]]) {
    device const float* own = logits + ulong(place.x) * args.experts;
    float last_score = 0.0f;
    uint last_expert = 0, my_expert = 0;
    for (uint rank = 0; rank < args.top_k; rank++) {
        float best = 2.0f * LOWEST;
        uint best_expert = args.experts - 1;
        for (uint expert = lane; expert < args.experts; expert += LANES) {
            float score = merit(args, own, biases, expert);
            bool is_left = score < last_score || (score == last_score && expert > last_expert);
            if ((rank == 0 || is_left) && score > best) {
                best = score;
                best_expert = expert;
            }
        }
        last_score = simd_max(best);
        last_expert = simd_min(best == last_score ? best_expert : args.experts - 1);
        if (lane == rank) my_expert = last_expert;
    }
    bool is_chosen = lane < args.top_k;
    float logit = is_chosen && own[my_expert] > LOWEST ? own[my_expert] : LOWEST;
    float highest = simd_max(logit);
    float weight = args.sigmoid != 0 ? logistic(logit) : exp(max(logit - highest, -100.0f));
    float total = simd_sum(is_chosen ? weight : 0.0f);
    if (is_chosen) {
        float scale = args.has_scales != 0 ? scales[my_expert] : 1.0f;
        routes[place.x * args.top_k + lane] = my_expert;
        shares[place.x * args.top_k + lane] = weight / total * scale;
    }
}

struct Gathering {
    uint experts;
    uint visits;
    uint tiles;  // At least visits / TILE_ROWS + min(experts, visits).
};

// Sort the visits into tiles by expert. One threadgroup; a thread owns every 256th expert.
kernel void gather(constant Gathering& args [[buffer(0)]],
                   device const uint* routes [[buffer(1)]],
                   device ExpertTile* tiles [[buffer(2)]],
                   uint index [[thread_index_in_threadgroup]]) {
    threadgroup uint needed[GATHER_THREADS];
    uint mine = 0;
    for (uint expert = index; expert < args.experts; expert += GATHER_THREADS) {
        uint count = 0;
        for (uint visit = 0; visit < args.visits; visit++) count += routes[visit] == expert ? 1 : 0;
        mine += (count + TILE_ROWS - 1) / TILE_ROWS;
    }
    needed[index] = mine;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    uint next = 0, used = 0;
    for (uint i = 0; i < GATHER_THREADS; i++) {
        next += i < index ? needed[i] : 0;
        used += needed[i];
    }
    for (uint tile = used + index; tile < args.tiles; tile += GATHER_THREADS) tiles[tile].count = 0;
    for (uint expert = index; expert < args.experts; expert += GATHER_THREADS) {
        uint count = 0;
        for (uint visit = 0; visit < args.visits; visit++) {
            if (routes[visit] != expert) continue;
            device ExpertTile* tile = tiles + next + count / TILE_ROWS;
            tile->expert = expert;
            tile->rows[count % TILE_ROWS] = visit;
            tile->count = count % TILE_ROWS + 1;
            count++;
        }
        next += (count + TILE_ROWS - 1) / TILE_ROWS;
    }
}

struct Blending {
    uint width;
    uint top_k;
    uint has_shared;
    uint has_gate;
    uint has_residual;
};

// Sum a row's experts by rank, then the shared one, then the residual.
// Grid (rows, groups of 64 channels), 64 threads.
kernel void blend(constant Blending& args [[buffer(0)]],
                  device const float* visits [[buffer(1)]],
                  device const float* shares [[buffer(2)]],
                  device const float* shared [[buffer(3)]],
                  device const float* gates [[buffer(4)]],
                  device const float* residual [[buffer(5)]],
                  device float* out [[buffer(6)]],
                  uint3 place [[threadgroup_position_in_grid]],
                  uint index [[thread_index_in_threadgroup]]) {
    uint channel = place.y * 64 + index;
    if (channel >= args.width) return;
    ulong at = ulong(place.x) * args.width + channel;
    float sum = 0.0f;
    for (uint visit = place.x * args.top_k; visit < (place.x + 1) * args.top_k; visit++) {
        sum = fma(shares[visit], visits[ulong(visit) * args.width + channel], sum);
    }
    if (args.has_shared != 0) {
        sum = fma(args.has_gate != 0 ? logistic(gates[place.x]) : 1.0f, shared[at], sum);
    }
    out[at] = args.has_residual != 0 ? sum + residual[at] : sum;
}
