// Draw a token from a whole row of logits, so that the row need not go to the host. One block.
//
// Method  Each token gets an exponentially distributed time, divided by its weight, and the
//         earliest wins. That needs no running sum, and no order among the threads.
// Error   A time has 32 bits, which is too coarse for probabilities under about 10^-9.

#include "common.cuh"

constexpr int THREADS = 1024;

struct Bias {
    int token;
    float amount;
};

struct Drawn {
    int token;
    float share_ahead;  // Of the probability at temperature 1, that likelier tokens have.
};

// MurmurHash3's last step.
DEVICE u32 scramble(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

// `logits` is a copy, which this changes. No token has two biases.
KERNEL void __launch_bounds__(THREADS)
    draw(float *logits, int width, const Bias *biases, int bias_count, float temperature,
         u32 first_key, u32 second_key, Drawn *drawn) {
    begin_kernel();
    for (int i = threadIdx.x; i < bias_count; i += THREADS)
        logits[biases[i].token] += biases[i].amount;
    __syncthreads();

    float largest = -infinity(), best = -infinity();
    int token = 0;
    UNROLL_BY(8) for (int i = threadIdx.x; i < width; i += THREADS) {
        const float uniform = (scramble(scramble(i + first_key) ^ second_key) + 0.5f) * 0x1p-32f;
        const float score = fmaf(-temperature, __logf(-log1pf(-uniform)), logits[i]);
        largest = fmaxf(largest, logits[i]);
        if (score > best) best = score, token = i;
    }
    largest = from_sort_key(block_max(sort_key(largest)));
    token = ~u32(block_max(u64(sort_key(best)) << 32 | ~u32(token)));

    const float own = logits[token];
    float total = 0.0f, ahead = 0.0f;
    UNROLL_BY(8) for (int i = threadIdx.x; i < width; i += THREADS) {
        const float logit = logits[i];
        const float weight = logit == logit ? fast_exp2((logit - largest) * LOG2_E) : 0.0f;
        total += weight;
        if (logit > own || (logit == own && i < token)) ahead += weight;
    }
    total = block_sum(total), ahead = block_sum(ahead);
    if (threadIdx.x == 0) *drawn = {token, ahead / total};
}
