// Encode a page as format.py does. A block is turned to [channels][tokens] first, so that lanes
// are tokens and every sum runs down a lane.
#pragma once

#include "expand.h"
#include "pack.h"
#include "viterbi.h"

enum { OUTLIER_ENERGY = 16 };

// Round to the nearest float16, clamping what would overflow.
INLINE uint16_t to_half(float value) {
    float size = fminf(fabsf(value), 65504.0f);
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    uint32_t normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    uint32_t half = size < 0x1p-14f ? (uint32_t)(size * 0x1p24f + 0.5f) : normal;
    return (uint16_t)(half | (value < 0) << 15);
}

// The mean of the tokens from `skip` on, without those far larger than the median one.
static void find_mean(int head_dim, const uint16_t *values, int skip, uint16_t *mean) {
    float energies[TOKENS], median = 0;
    for (int token = skip; token < TOKENS; token++) {
        floats squares = {0};
        for (int channel = 0; channel < head_dim; channel += LANES) {
            floats part = load_halves(values + token * head_dim + channel);
            squares = multiply_add(part, part, squares);
        }
        energies[token] = sum_of_lanes(squares);
    }
    for (int token = skip; token < TOKENS; token++) {
        int below = 0;
        for (int other = skip; other < TOKENS; other++) below += energies[other] < energies[token];
        if (2 * below < TOKENS - skip && energies[token] > median) median = energies[token];
    }
    float sums[MAX_HEAD] = {0}, counted = 0;
    for (int token = skip; token < TOKENS; token++) {
        if (energies[token] > OUTLIER_ENERGY * median) continue;
        counted++;
        for (int channel = 0; channel < head_dim; channel += LANES) {
            AT(floats, sums + channel) += load_halves(values + token * head_dim + channel);
        }
    }
    for (int channel = 0; channel < head_dim; channel++) {
        mean[channel] = to_half(sums[channel] / fmaxf(counted, 1));
    }
}

// Centre and turn a block, and bring each token to the codebook's deviation. `stretches` receives
// the factors that would undo that.
static void find_targets(const turbo_codebook *book, int head_dim, const uint16_t *values,
                         const uint16_t *mean, int skip, float (*targets)[TOKENS],
                         float *stretches) {
    for (int token = 0; token < TOKENS; token++) {
        float centred[MAX_BLOCK];
        floats squares = {0};
        for (int channel = 0; channel < book->block; channel += LANES) {
            floats part = load_halves(values + token * head_dim + channel);
            part = token < skip ? (floats){0} : part - load_halves(mean + channel);
            squares = multiply_add(part, part, squares);
            AT(floats, centred + channel) = part;
        }
        stretches[token] = sqrtf(sum_of_lanes(squares) / (float)book->block) / book->deviation;
        float factor = 1 / fmaxf(stretches[token], 1e-20f);
        for (int channel = 0; channel < book->block; channel++) {
            targets[channel][token] = centred[channel] * factor;
        }
    }
}

// The positive half of a scalar codebook.
typedef struct {
    float midpoints[MAX_LEVELS / 2];  // Below each level.
    float levels[MAX_LEVELS / 2];
} ladder;

// The gain of each token with which its nearest levels point most its own way.
INLINE floats best_gains(const turbo_codebook *book, const ladder *rungs, int count,
                         const float *targets) {
    floats best = {0}, best_agreement = all_floats(-1);
    for (int i = 0; i < book->gain_count; i++) {
        floats gain = all_floats(book->gains[i]), along = {0}, squares = {0};
        for (int channel = 0; channel < book->block; channel++) {
            floats size = absolute(AT(floats, targets + channel * TOKENS)), gained = size * gain;
            floats level = all_floats(rungs->levels[0]);
            UNROLLED for (int rung = 1; rung < count; rung++) {
                ints passed = gained > all_floats(rungs->midpoints[rung]);
                level = larger(level, (floats)(passed & (ints)all_floats(rungs->levels[rung])));
            }
            along = multiply_add(level, size, along);
            squares = multiply_add(level, level, squares);
        }
        floats agreement = along * along / squares;
        ints better = agreement > best_agreement;
        best = (floats)((better & (ints)gain) | (~better & (ints)best));
        best_agreement = larger(best_agreement, agreement);
    }
    return best;
}

INLINE void round_to_levels(const turbo_codebook *book, int count, float (*targets)[TOKENS],
                            uint8_t (*indices)[TOKENS]) {
    ladder rungs;
    for (int rung = 0; rung < count; rung++) {
        rungs.levels[rung] = book->levels[count + rung];
        rungs.midpoints[rung] = (rungs.levels[rung] + book->levels[count + rung - 1]) / 2;
    }
    float gains[TOKENS];
    for (int token = 0; token < TOKENS; token += LANES) {
        AT(floats, gains + token) = best_gains(book, &rungs, count, targets[0] + token);
    }
    for (int channel = 0; channel < book->block; channel++) {
        for (int token = 0; token < TOKENS; token++) {
            float gained = targets[channel][token] * gains[token];
            int passed = 0;
            UNROLLED for (int i = 1; i < count; i++) passed += fabsf(gained) > rungs.midpoints[i];
            indices[channel][token] = gained > 0 ? count + passed : count - 1 - passed;
        }
    }
}

// The scales that give each token's levels the length that its values had.
static void find_scales(const turbo_codebook *book, uint8_t (*indices)[TOKENS],
                        const float *stretches, uint16_t *scales) {
    words table = level_table(book, VALUES);
    int32_t squares[TOKENS] = {0};
    for (int channel = 0; channel < book->block; channel++) {
        int8_t levels[TOKENS];
        for (int token = 0; token < TOKENS; token += 4 * LANES) {
            AT(words, levels + token) = look_up(table, AT(words, indices[channel] + token));
        }
        for (int token = 0; token < TOKENS; token++) {
            squares[token] += levels[token] * levels[token];
        }
    }
    for (int token = 0; token < TOKENS; token++) {
        float rms = sqrtf((float)squares[token] / (float)book->block);
        scales[token] = to_half(stretches[token] * book->deviation / rms);
    }
}

INLINE void encode(const turbo_codebook *book, cache_side side, int head_dim,
                   const uint16_t *values, int skip, uint8_t *page) {
    uint16_t *mean = (uint16_t *)page;
    find_mean(head_dim, values, skip, mean);
    for (int first = 0; first < head_dim; first += book->block) {
        _Alignas(64) float targets[MAX_BLOCK][TOKENS], stretches[TOKENS];
        _Alignas(64) uint8_t indices[MAX_BLOCK][TOKENS], path_bits[RUN][TOKENS], starts[TOKENS];
        find_targets(book, head_dim, values + first, mean + first, skip, targets, stretches);
        if (!book->has_trellis) {
            if (book->bits == 2) round_to_levels(book, 2, targets, indices);
            if (book->bits == 3) round_to_levels(book, 4, targets, indices);
            if (book->bits == 4) round_to_levels(book, 8, targets, indices);
        }
        for (int at = 0; at < book->block; at += RUN) {
            if (book->has_trellis) {
                search_trellis(book, targets + at, indices + at, path_bits, starts);
            }
            uint32_t *run = (uint32_t *)(page + run_offset(book, head_dim, first + at));
            pack_run(book, side, indices + at, path_bits, starts, run);
        }
        uint16_t *scales = (uint16_t *)(page + scales_offset(book, head_dim, first));
        find_scales(book, indices, stretches, scales);
    }
}

static void encode_keys(const void *book, int head_dim, const uint16_t *values, int skip,
                        uint8_t *page) {
    encode(book, KEYS, head_dim, values, skip, page);
}

static void encode_values(const void *book, int head_dim, const uint16_t *values, int skip,
                          uint8_t *page) {
    encode(book, VALUES, head_dim, values, skip, page);
}
