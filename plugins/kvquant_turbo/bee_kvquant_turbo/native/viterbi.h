// The Viterbi search of trellis.py, with one token in each 16-bit lane, so that no step moves
// anything across lanes.
//
// Costs   A step's errors are counted from its least, in units that make neighbouring levels
//         about 60 apart, and capped. Any state can be reached from any other in MEMORY steps, so
//         costs counted from state 0's stay within (MEMORY + 1) * MAX_COST, and never overflow.
#pragma once

#include "layout.h"

enum { STATES = 1 << MEMORY, MAX_COST = 3000, SEARCHED = 2 * LANES };

INLINE int subset_of(int window) {
    return 2 * __builtin_parity(window & HIGH_TAPS) + __builtin_parity(window & LOW_TAPS);
}

// For one channel of all tokens: each subset's cost, and which of its members is nearest.
typedef struct {
    int16_t costs[4][TOKENS];
    int8_t members[4][TOKENS];
} trellis_step;

static void price_step(const turbo_codebook *book, const float *targets, trellis_step *step) {
    float errors[4][TOKENS], members[4][TOKENS];
    for (int subset = 0; subset < 4; subset++) {
        for (int token = 0; token < TOKENS; token += LANES) {
            floats target = AT(floats, targets + token), level = all_floats(book->levels[subset]);
            ints member = {0};
            for (int above = subset + 4; above < 2 << book->bits; above += 4) {
                int lower = book->levels[above - 4], upper = book->levels[above];
                ints passed = target > all_floats(0.5f * (float)(lower + upper));
                level += to_floats(passed & (upper - lower));
                member -= passed;
            }
            AT(floats, errors[subset] + token) = (target - level) * (target - level);
            AT(floats, members[subset] + token) = to_floats(member);
        }
    }
    float least[TOKENS];
    for (int token = 0; token < TOKENS; token += LANES) {
        floats negated = -AT(floats, errors[0] + token);
        for (int i = 1; i < 4; i++) negated = larger(negated, -AT(floats, errors[i] + token));
        AT(floats, least + token) = -negated;
    }
    float unit = (float)(24 << 2 * book->bits) / (book->deviation * book->deviation);
    for (int subset = 0; subset < 4; subset++) {
        for (int token = 0; token < TOKENS; token++) {
            int cost = (int)((errors[subset][token] - least[token]) * unit + 0.5f);
            step->costs[subset][token] = (int16_t)(cost < MAX_COST ? cost : MAX_COST);
            step->members[subset][token] = (int8_t)members[subset][token];
        }
    }
}

// Bit s % 16 of word s / 16 is the oldest bit of the best window that ends in state s.
typedef struct {
    unsigned_shorts oldest_bits[STATES / 16];
} survivors;

// States j and j + STATES / 2 both lead to 2 j and 2 j + 1. A window's first and last bits each
// flip its subset's high bit, so the four branches have only two costs.
INLINE void advance(const shorts *before, const shorts prices[4], shorts *after, survivors *kept) {
    for (int group = 0; group < STATES / 16; group++) {
        shorts turned[4];
        unsigned_shorts oldest = {0};
        UNROLLED for (int i = 0; i < 4; i++) turned[i] = prices[i ^ subset_of(16 * group)];
        UNROLLED for (int i = 15; i >= 0; i--) {
            int parent = 8 * group + i / 2;
            shorts from_low = before[parent] + turned[subset_of(i)];
            shorts from_high = before[parent + STATES / 2] + turned[subset_of(i) ^ 2];
            after[16 * group + i] = smaller_shorts(from_low, from_high);
            oldest = oldest + oldest - (unsigned_shorts)(from_high < from_low);
        }
        kept->oldest_bits[group] = oldest;
    }
}

// Fill `kept` for the tokens from `first` on, and return each one's cheapest last state.
static shorts search_forward(const trellis_step *steps, int first, survivors *kept) {
    _Alignas(64) shorts costs[2][STATES];
    memset(costs[0], 0, sizeof costs[0]);
    for (int channel = 0; channel < RUN; channel++) {
        const shorts *before = costs[channel % 2];
        shorts prices[4];
        for (int i = 0; i < 4; i++) {
            prices[i] = AT(shorts, steps[channel].costs[i] + first) - before[0];
        }
        advance(before, prices, costs[1 - channel % 2], kept + channel);
    }
    shorts least = costs[0][0], cheapest = {0};
    for (int16_t state = 1; state < STATES; state++) {
        shorts cheaper = costs[0][state] < least;
        cheapest = (cheaper & state) | (cheapest & ~cheaper);
        least = smaller_shorts(least, costs[0][state]);
    }
    return cheapest;
}

// Choose a run's level indices, path bits and starts. The first three are [RUN][TOKENS].
static void search_trellis(const turbo_codebook *book, float (*targets)[TOKENS],
                           uint8_t (*indices)[TOKENS], uint8_t (*path_bits)[TOKENS],
                           uint8_t *starts) {
    trellis_step steps[RUN];
    for (int channel = 0; channel < RUN; channel++) {
        price_step(book, targets[channel], steps + channel);
    }
    uint8_t subsets[2 * STATES];
    for (int window = 0; window < 2 * STATES; window++) subsets[window] = subset_of(window);

    for (int first = 0; first < TOKENS; first += SEARCHED) {
        _Alignas(64) survivors kept[RUN];
        shorts last = search_forward(steps, first, kept);
        int states[SEARCHED];
        for (int lane = 0; lane < SEARCHED; lane++) states[lane] = last[lane];
        for (int channel = RUN - 1; channel >= 0; channel--) {
            for (int lane = 0; lane < SEARCHED; lane++) {
                int state = states[lane], token = first + lane;
                int oldest = kept[channel].oldest_bits[state >> 4][lane] >> (state & 15) & 1;
                int window = oldest << MEMORY | state, subset = subsets[window];
                indices[channel][token] = 4 * steps[channel].members[subset][token] + subset;
                path_bits[channel][token] = window & 1;
                states[lane] = window >> 1;
            }
        }
        for (int lane = 0; lane < SEARCHED; lane++) starts[first + lane] = states[lane];
    }
}
