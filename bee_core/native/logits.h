// Passes over a row of logits, written so that the compiler turns each into vector code.
//
// Order   Sums run in LANES interleaved parts, so every instruction set gives the same bits.
// NaN     Counts as -inf.
// Error   An exponential is within 2e-7 of the true one, relatively; below e^-87 it is 0.
#ifndef BEE_LOGITS_H
#define BEE_LOGITS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define BEE_PASS __attribute__((target_clones("avx512f", "avx2", "default"), unused)) static
#else
#define BEE_PASS __attribute__((unused)) static
#endif

enum { LANES = 32, BLOCK = 256 };

// exp(x) for x <= 0 if it is `wanted`, and otherwise 0.
static inline float bee_exp_of_negative(float x, int wanted) {
    // Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold.
    const float shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
    const float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    const float high = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    float result = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * high)));
    uint32_t power, bits;
    memcpy(&power, &shifted, 4);
    memcpy(&bits, &result, 4);
    bits = (bits + (power << 23)) & -(uint32_t)(wanted & (x > -87.0f));
    memcpy(&result, &bits, 4);
    return result;
}

BEE_PASS float bee_largest(const float *x, int count) {
    float lanes[LANES], largest = -INFINITY;
    int i = 0;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = -INFINITY;
    for (; i + LANES <= count; i += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            lanes[lane] = x[i + lane] > lanes[lane] ? x[i + lane] : lanes[lane];
        }
    }
    for (; i < count; i++) largest = x[i] > largest ? x[i] : largest;
    for (int lane = 0; lane < LANES; lane++) largest = fmaxf(lanes[lane], largest);
    return largest;
}

BEE_PASS int bee_count_from(const float *x, int count, float floor) {
    int found = 0;
    for (int i = 0; i < count; i++) found += x[i] >= floor;
    return found;
}

// Move the values from `floor` up to the front, and their ids to `kept`, which may be `ids`.
BEE_PASS int bee_keep_from(float *x, const int *ids, int count, float floor, int *kept) {
    int size = 0;
    for (int start = 0; start < count; start += LANES) {
        const int lanes = count - start < LANES ? count - start : LANES;
        uint32_t found = 0;
        for (int lane = 0; lane < lanes; lane++) {
            found |= (uint32_t)(x[start + lane] >= floor) << lane;
        }
        for (; found; found &= found - 1, size++) {
            const int i = start + __builtin_ctz(found);
            x[size] = x[i];
            kept[size] = ids[i];
        }
    }
    return size;
}

// The sum of exp((x - top) * scale) over the values from `floor` up. Unless it is null, `weights`
// gets each term.
BEE_PASS double bee_exponentials(const float *x, int count, float top, float scale, float floor,
                                 double *weights) {
    double lanes[LANES] = {0}, total = 0;
    for (int start = 0; start < count; start += BLOCK) {
        const int size = count - start < BLOCK ? count - start : BLOCK;
        float terms[BLOCK];
        for (int i = 0; i < size; i++) {
            terms[i] = bee_exp_of_negative((x[start + i] - top) * scale, x[start + i] >= floor);
        }
        for (int i = size; i < BLOCK; i++) terms[i] = 0;
        for (int lane = 0; lane < LANES; lane++) {
            float part = 0;
            for (int i = 0; i < BLOCK; i += LANES) part += terms[i + lane];
            lanes[lane] += part;
        }
        for (int i = 0; weights && i < size; i++) weights[start + i] = terms[i];
    }
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return total;
}

// The standard deviation of the finite values, of which `top` is the largest.
BEE_PASS double bee_deviation(const float *x, int count, float top) {
    double sums[LANES] = {0}, squares[LANES] = {0}, sum = 0, square = 0;
    int finite = 0;
    for (int start = 0; start < count; start += BLOCK) {
        const int size = count - start < BLOCK ? count - start : BLOCK;
        float gaps[BLOCK];
        for (int i = 0; i < size; i++) {
            finite += x[start + i] > -INFINITY;
            gaps[i] = x[start + i] > -INFINITY ? x[start + i] : top;
        }
        for (int i = size; i < BLOCK; i++) gaps[i] = top;
        for (int i = 0; i < BLOCK; i += LANES) {
            for (int lane = 0; lane < LANES; lane++) {
                const double gap = gaps[i + lane] - top;
                sums[lane] += gap;
                squares[lane] += gap * gap;
            }
        }
    }
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane], square += squares[lane];
    return sqrt(fmax(square / finite - (sum / finite) * (sum / finite), 0));
}

#endif
