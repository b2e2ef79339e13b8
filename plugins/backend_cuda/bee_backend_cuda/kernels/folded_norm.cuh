// An RMS norm without a launch of its own, between the matmul that makes its input and the next.
//
// The first matmul writes x * guess * weight as the operand, and adds up the squares of x * guess.
// The second multiplies its sums by the factor that is still missing.
//
// Guess   The factor of the norm before, on the same residual stream. It keeps the operand within
//         float16 unless a value of the stream grows about a million times in one step.
// Bits    The squares are added as integers, so their order does not matter.
#pragma once

#include "activations.cuh"

constexpr float HEADROOM = 16.0f, SQUARE_UNITS = 1 << 20;

// A cache line for each row, so that rows do not wait for each other's atomics.
struct __align__(128) RowNorm {
    u64 squares;
    float guess;

    DEVICE void begin(float earlier_factor) { squares = 0, guess = earlier_factor; }
};

// For the first matmul. Without `norms`, no norm follows it.
struct Folding {
    RowNorm *norms;
    const float *weight;
    Operand out;

    // These two take x * guess.
    static DEVICE float operand(float guessed, float gain) {
        return guessed * gain * (1 / HEADROOM);
    }
    static DEVICE u64 square(float guessed) {
        return u64(fminf(fmaf(guessed * guessed, SQUARE_UNITS, 0.5f), 1e18f));
    }

    // Each run of LANES lanes adds its squares to its row's.
    template <int LANES>
    DEVICE void add(int row, bool real, u64 squares) const {
        UNROLL for (int distance = 1; distance < LANES; distance *= 2)
            squares += __shfl_xor_sync(WARP, squares, distance);
        if (real && lane_id() % LANES == 0) atomicAdd(&norms[row].squares, squares);
    }
};

// For the second matmul. Without `norms`, its operand is a plain one.
struct Scaling {
    const RowNorm *norms;
    RowNorm *next;  // Of the norm that takes this one's factor as its guess.
    float inverse_width, epsilon;

    // What a row's sums must be multiplied by. One thread for each row `hands_on` the guess.
    DEVICE float of(int row, bool hands_on) const {
        if (!norms) return OPERAND_SCALE;
        const float guess = norms[row].guess, squares = norms[row].squares / SQUARE_UNITS;
        const float factor = rsqrtf(fmaf(squares, inverse_width, epsilon * guess * guess) + 1e-20f);
        if (next && hands_on) next[row].begin(guess * factor);
        return factor * HEADROOM * OPERAND_SCALE;
    }
};
