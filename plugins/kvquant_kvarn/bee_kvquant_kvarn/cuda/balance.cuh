// The scales that balance a page's tokens and channels, as format.py finds them, by one block.
//
// A line is a token or a channel, and a thread takes a whole line. Tokens are numbered first.

constexpr int LINES = PAGE_TOKENS + HEAD_DIM;

constexpr int FIRST_ROW = OF_KEYS ? PAGE_TOKENS : 0, ROW_COUNT = OF_KEYS ? HEAD_DIM : PAGE_TOKENS;
constexpr int FIRST_COLUMN = OF_KEYS ? 0 : PAGE_TOKENS, COLUMN_COUNT = LINES - ROW_COUNT;

// Call `work` with each of `count` lines from `first` on, and wait for the whole block.
template <class Work>
DEVICE void each_line(int first, int count, Work work) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) work(first + i);
    __syncthreads();
}

DEVICE float clamp(float value, float least, float most) {
    return fminf(fmaxf(value, least), most);
}

// Of an array in shared memory. Every warp gets it.
DEVICE float largest(const float *values, int count, float sign = 1.0f) {
    float most = -infinity();
    for (int i = lane_id(); i < count; i += 32) most = fmaxf(most, sign * values[i]);
    return warp_max(most);
}

// It lives in shared memory.
struct Balance {
    const u16 *tokens;
    int skip;
    float factors[LINES];  // What each line is multiplied by: 1 over its scale.
    float best[LINES], logs[LINES], deviations[LINES];
    float usual_peak;

    // Tokens that are never read have stand-ins.
    DEVICE const u16 *token(int t) const { return tokens + (t < skip ? t + skip : t) * HEAD_DIM; }

    // Call `see` with each value of a line, times the factor of the line that it crosses.
    template <class See>
    DEVICE void along(int line, See see) const {
        if (line >= PAGE_TOKENS) {
            UNROLL_BY(16) for (int t = 0; t < PAGE_TOKENS; ++t)
                see(from_half(token(t)[line - PAGE_TOKENS]) * factors[t]);
            return;
        }
        for (int channel = 0; channel < HEAD_DIM; channel += 32) {
            Pair pairs[16];
            read_pairs(reinterpret_cast<const u8 *>(token(line) + channel), pairs);
            UNROLL for (int i = 0; i < 32; ++i)
                see(from_half(pairs[i / 2] >> i % 2 * 16) * factors[PAGE_TOKENS + channel + i]);
        }
    }

    // About the line's first value, so that a large mean does not cancel the deviation's digits.
    DEVICE void measure(int line) {
        const bool is_token = line < PAGE_TOKENS;
        const float count = is_token ? HEAD_DIM : PAGE_TOKENS;
        const float origin = is_token ? from_half(token(line)[0]) * factors[PAGE_TOKENS]
                                      : from_half(token(0)[line - PAGE_TOKENS]) * factors[0];
        float sum = 0.0f, squares = 0.0f;
        along(line, [&](float value) {
            value -= origin;
            sum += value, squares = fmaf(value, value, squares);
        });
        deviations[line] =
            sqrtf(fmaxf(squares - sum * sum / count, 0.0f) / (count - 1)) * factors[line];
    }

    DEVICE void rescale(int line) {
        const float step = logf(clamp(deviations[line], LEAST_DEVIATION, MOST_DEVIATION));
        const float next = clamp(logs[line] + step, LEAST_LOG, MOST_LOG);
        const float change = expf(logs[line] - next);
        logs[line] = next, factors[line] *= change, deviations[line] *= change;
    }

    DEVICE float spread(int first, int count) const {
        const float most = largest(deviations + first, count);
        const float least = -largest(deviations + first, count, -1.0f);
        return clamp(most, LEAST_DEVIATION, MOST_DEVIATION) /
               clamp(least, LEAST_DEVIATION, MOST_DEVIATION);
    }

    // Bring each huge token down to the others' size.
    DEVICE void tame_outliers() {
        float *peaks = deviations;
        each_line(0, PAGE_TOKENS, [&](int t) {
            float peak = 0.0f;
            along(t, [&](float value) { peak = fmaxf(peak, fabsf(value)); });
            peaks[t] = peak;
        });
        each_line(0, PAGE_TOKENS, [&](int t) {
            int rank = 0;
            for (int other = 0; other < PAGE_TOKENS; ++other)
                rank += peaks[other] < peaks[t] || (peaks[other] == peaks[t] && other < t);
            if (rank == PAGE_TOKENS / 2) usual_peak = peaks[t];
        });
        each_line(0, PAGE_TOKENS, [&](int t) {
            if (usual_peak > 0.0f && peaks[t] > OUTLIER * usual_peak)
                factors[t] = 1.0f / fminf(peaks[t] / usual_peak, MOST_EXCESS);
        });
    }

    // Leaves the factors of the round with the least imbalance.
    DEVICE void find(const u16 *page_tokens, int skipped) {
        if (threadIdx.x == 0) tokens = page_tokens, skip = skipped;
        each_line(0, LINES, [&](int line) { factors[line] = 1.0f, logs[line] = 0.0f; });
        tame_outliers();
        each_line(0, LINES, [&](int line) { measure(line); });
        float least = infinity();
        for (int round = 0;; ++round) {
            const float imbalance = spread(0, PAGE_TOKENS) + spread(PAGE_TOKENS, HEAD_DIM);
            each_line(0, imbalance <= least ? LINES : 0,
                      [&](int line) { best[line] = factors[line]; });
            least = fminf(least, imbalance);
            if (round == ROUNDS) break;
            each_line(FIRST_COLUMN, COLUMN_COUNT, [&](int line) { rescale(line); });
            each_line(FIRST_ROW, ROW_COUNT, [&](int line) { measure(line), rescale(line); });
            each_line(FIRST_COLUMN, COLUMN_COUNT, [&](int line) { measure(line); });
        }
        each_line(0, LINES, [&](int line) { factors[line] = best[line]; });
    }
};
