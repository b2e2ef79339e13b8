// kvarn2 to kvarn8, as a fragment for the Metal backend's attention and sealing.
//
// Layout  Halves: a scale and a zero for each row of the tile, and a factor for each column. Then
//         the codes, token by token, in the backend's planes. Six bits are planes of 4 and of 2.
//         A value is (code * scale[row] + zero[row]) * other[column].
// Host    Declares BITS and IS_KEYS. A row is a channel of keys, or a token of values.
// Error   It balances for 4 rounds where the reference takes 16, and in float.

enum {
    TILE_ROWS = IS_KEYS != 0 ? HEAD_DIM : PAGE_TOKENS,
    LINES = HEAD_DIM + PAGE_TOKENS,  // The rows, and then the columns.
    FIRST_TOKEN = IS_KEYS != 0 ? HEAD_DIM : 0,  // Among the lines, like the next.
    FIRST_CHANNEL = IS_KEYS != 0 ? 0 : PAGE_TOKENS,
    ZEROS_AT = TILE_ROWS,  // In halves. A column's factor is at ZEROS_AT + its line.
    CODES_AT = 2 * (TILE_ROWS + LINES),
    LOW_BITS = BITS == 6 ? 4 : BITS,
    LARGEST_CODE = (1 << BITS) - 1,
    ROUNDS = 4,
};

// The notes. A line's gain is the inverse of its scale.
enum {
    GAIN = 0,
    BEST_GAIN = LINES,
    DEVIATION = 2 * LINES,  // Before the line's own gain.
    DAMPING = 3 * LINES,    // For each token: what brings a huge one down to the others' size.
    PEAK = DEVIATION,       // For each token, before balancing.
    LOW = GAIN,             // For each row, after balancing; like the next.
    STEP = DEVIATION,
};
#define PAGE_NOTES (DAMPING + PAGE_TOKENS)

// Tokens that are never read give way to stand-ins.
inline float value_at(PageTokens tokens, uint token, uint channel) {
    return token_value(tokens, token < tokens.skip ? token + tokens.skip : token, channel);
}

inline uint line_length(uint line) {
    return uint(line < TILE_ROWS ? LINES - TILE_ROWS : TILE_ROWS);
}

// Element i of a line, times the gain of the line that crosses it there.
inline float element(PageTokens tokens, threadgroup const float* notes, uint gains, uint line,
                     uint i) {
    bool is_token = (line < TILE_ROWS) != (IS_KEYS != 0);
    uint token = is_token ? line - FIRST_TOKEN : i, channel = is_token ? i : line - FIRST_CHANNEL;
    float gain = notes[gains + i + (line < TILE_ROWS ? TILE_ROWS : 0)];
    return value_at(tokens, token, channel) * notes[DAMPING + token] * gain;
}

inline float line_deviation(PageTokens tokens, threadgroup const float* notes, uint line) {
    // Sums are taken about the first element, so that a large mean does not swamp them.
    float origin = element(tokens, notes, GAIN, line, 0), sum = 0.0f, squares = 0.0f;
    for (uint i = 1; i < line_length(line); i++) {
        float x = element(tokens, notes, GAIN, line, i) - origin;
        sum += x;
        squares = fma(x, x, squares);
    }
    float count = float(line_length(line));
    return sqrt(max(squares - sum * sum / count, 0.0f) / (count - 1.0f));
}

inline float balanced_deviation(threadgroup const float* notes, uint line) {
    return clamp(notes[DEVIATION + line] * notes[GAIN + line], 1.0e-3f, 1.0e3f);
}

inline void even_out(threadgroup float* notes, uint line) {
    float gain = notes[GAIN + line] / balanced_deviation(notes, line);
    notes[GAIN + line] = clamp(gain, exp(-10.0f), exp(0.3f));
}

inline float unevenness(threadgroup const float* notes, uint first, uint stop) {
    float least = -LOWEST, most = 0.0f;
    for (uint line = first; line < stop; line++) {
        least = min(least, balanced_deviation(notes, line));
        most = max(most, balanced_deviation(notes, line));
    }
    return most / least;
}

inline void damp_outliers(PageTokens tokens, uint token, threadgroup float* notes) {
    float peak = 0.0f;
    for (uint c = 0; c < HEAD_DIM; c++) peak = max(peak, fabs(value_at(tokens, token, c)));
    notes[PEAK + token] = peak;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (rank_among(notes + PEAK, 0, token) == PAGE_TOKENS / 2) notes[GAIN] = peak;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float usual = notes[GAIN];
    bool is_huge = usual > 0.0f && peak > 8.0f * usual;
    notes[DAMPING + token] = is_huge ? max(usual / peak, 1.0f / 16384.0f) : 1.0f;
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// A thread takes every 128th row, and every 128th column.
inline void balance(PageTokens tokens, uint index, threadgroup float* notes) {
    for (uint line = index; line < LINES; line += PAGE_TOKENS) notes[GAIN + line] = 1.0f;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float least = -LOWEST;
    for (uint rounds = 0; rounds <= ROUNDS; rounds++) {
        for (uint line = index; line < TILE_ROWS; line += PAGE_TOKENS) {
            notes[DEVIATION + line] = line_deviation(tokens, notes, line);
            if (rounds > 0) even_out(notes, line);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        for (uint line = TILE_ROWS + index; line < LINES; line += PAGE_TOKENS) {
            notes[DEVIATION + line] = line_deviation(tokens, notes, line);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        float imbalance = unevenness(notes, 0, TILE_ROWS) + unevenness(notes, TILE_ROWS, LINES);
        least = min(least, imbalance);
        for (uint line = index; imbalance == least && line < LINES; line += PAGE_TOKENS) {
            notes[BEST_GAIN + line] = notes[GAIN + line];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        for (uint line = TILE_ROWS + index; line < LINES; line += PAGE_TOKENS) {
            even_out(notes, line);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
}

inline void prepare(PageTokens tokens, uint index, threadgroup float* notes) {
    damp_outliers(tokens, index, notes);
    balance(tokens, index, notes);
    for (uint row = index; row < TILE_ROWS; row += PAGE_TOKENS) {
        float low = -LOWEST, high = LOWEST;
        for (uint i = 0; i < line_length(row); i++) {
            float x = element(tokens, notes, BEST_GAIN, row, i) * notes[BEST_GAIN + row];
            low = min(low, x);
            high = max(high, x);
        }
        notes[LOW + row] = low;
        notes[STEP + row] = max((high - low) / float(LARGEST_CODE), 1.0e-10f);
    }
}

inline void write_line(threadgroup const float* notes, uint line, float gain, device half* halves) {
    if (line < TILE_ROWS) halves[line] = finite_half(notes[STEP + line] / gain);
    halves[ZEROS_AT + line] = finite_half((line < TILE_ROWS ? notes[LOW + line] : 1.0f) / gain);
}

inline void encode(device const half* values, threadgroup const float* notes, uint token,
                   device uchar* page) {
    threadgroup const float* channel_gains = notes + BEST_GAIN + FIRST_CHANNEL;
    float token_gain = notes[BEST_GAIN + FIRST_TOKEN + token] * notes[DAMPING + token];
    write_line(notes, FIRST_TOKEN + token, token_gain, (device half*)page);
    for (uint c = token; c < HEAD_DIM; c += PAGE_TOKENS) {
        write_line(notes, FIRST_CHANNEL + c, channel_gains[c], (device half*)page);
    }
    for (uint first = 0; first < HEAD_DIM; first += 8) {
        uint lows[8], tops[8];
        for (uint i = 0; i < 8; i++) {
            uint c = first + i, row = IS_KEYS != 0 ? c : token;
            float x = float(values[c]) * token_gain * channel_gains[c];
            float steps = (x - notes[LOW + row]) / notes[STEP + row];
            uint code = uint(clamp(steps, 0.0f, float(LARGEST_CODE)) + 0.5f);
            lows[i] = code & ((1u << LOW_BITS) - 1u);
            tops[i] = code >> LOW_BITS;
        }
        uint octet = (token * HEAD_DIM + first) / 8;
        write_codes(page + CODES_AT, LOW_BITS, octet, lows);
        if (BITS == 6) write_codes(page + CODES_AT + 4 * PAGE_OCTETS, 2, octet, tops);
    }
}

inline void decode(device const uchar* page, uint token, uint channel, thread float4* out) {
    uint octet = (token * HEAD_DIM + channel) / 8, codes[8], tops[8];
    read_codes(page + CODES_AT, LOW_BITS, octet, codes);
    if (BITS == 6) {
        read_codes(page + CODES_AT + 4 * PAGE_OCTETS, 2, octet, tops);
        UNROLL for (uint i = 0; i < 8; i++) codes[i] |= tops[i] << 4;
    }
    device const half* halves = (device const half*)page;
    float4 of_token = float4(float(halves[ZEROS_AT + FIRST_TOKEN + token]));
    UNROLL for (uint i = 0; i < 2; i++) {
        device const half4* four = (device const half4*)(halves + channel) + i;
        float4 of_channels = float4(four[(ZEROS_AT + FIRST_CHANNEL) / 4]);
        thread const uint* own = codes + 4 * i;
        float4 x = float4(uint4(own[0], own[1], own[2], own[3]));
        out[i] = IS_KEYS != 0 ? fma(x, float4(four[0]), of_channels) * of_token
                              : fma(x, float4(float(halves[token])), of_token) * of_channels;
    }
}
