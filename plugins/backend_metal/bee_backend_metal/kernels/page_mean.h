// A page's tokens while it is sealed, and what a fragment gets unless it prepares the page itself.

struct PageTokens {
    device const half* head;
    threadgroup const uint* starts;  // Of each token's values in `head`, which is a ring.
    uint skip;                       // The first so many are never read from the page.
};

inline float token_value(PageTokens tokens, uint token, uint channel) {
    return float(tokens.head[tokens.starts[token] + channel]);
}

// Where a token's number would stand if those from `first` on were sorted. Ties go by token.
inline uint rank_among(threadgroup const float* numbers, uint first, uint token) {
    uint rank = 0;
    for (uint t = first; t < PAGE_TOKENS; t++) {
        rank += numbers[t] < numbers[token] || (numbers[t] == numbers[token] && t < token) ? 1 : 0;
    }
    return rank;
}

#define OUTLIER_ENERGY 16.0f
#define MEAN_NOTES (HEAD_DIM + PAGE_TOKENS + 1)

// The notes begin with the mean. It leaves out the skipped tokens, and any with more than 16 times
// the median's sum of squares, as bee_core.page_parts.page_mean does.
inline void find_mean(PageTokens tokens, uint token, threadgroup float* notes) {
    threadgroup float* energies = notes + HEAD_DIM;
    threadgroup float* median_energy = energies + PAGE_TOKENS;
    float energy = 0.0f;
    for (uint c = 0; c < HEAD_DIM; c++) {
        energy = fma(token_value(tokens, token, c), token_value(tokens, token, c), energy);
    }
    energies[token] = energy;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    uint skip = tokens.skip, middle = (PAGE_TOKENS - skip - 1) / 2;
    if (token >= skip && rank_among(energies, skip, token) == middle) *median_energy = energy;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint c = token; c < HEAD_DIM; c += PAGE_TOKENS) {
        float sum = 0.0f, count = 0.0f;
        for (uint t = skip; t < PAGE_TOKENS; t++) {
            if (energies[t] > OUTLIER_ENERGY * *median_energy) continue;
            sum += token_value(tokens, t, c);
            count += 1.0f;
        }
        notes[c] = float(finite_half(sum / count));
    }
}
