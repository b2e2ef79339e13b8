// A chain of up to four row-wise ops in one launch: STAGE_0 to STAGE_3, on what SOURCE reads.
//
// Work    Blocks take rows in x, and a thread keeps eight columns in registers from stage to
//         stage. With a norm in the chain, one block holds the whole row.
// Timing  Every stage's weights are read before the kernel waits, and all its inputs at once.

#include "choices.cuh"
#include "folded_norm.cuh"
#include "lookahead.cuh"

// A stage is one of these, or a `Function` of the value and an operand.
enum { NO_STAGE = -1, RMS_NORM = FUNCTIONS, LAYER_NORM, HADAMARD };
enum { ROWS, COLUMNS, EXPERTS };
constexpr int AT_ONCE = THREADS <= 512 ? 9 : 3;  // Experts' outputs in flight, as registers allow.

struct Source {
    const float *x;
    const int *order;     // ROWS: the row to read for each row. COLUMNS: likewise for columns.
    const float *second;  // COLUMNS: the value whose columns follow those of x.
    const Choice *choices;
    int pitch;
    int count;  // COLUMNS: the columns that x gives.
};

// A function's operand is other + vector + number. A norm adds `other` and its bias, `second`.
struct Stage {
    const float *other;
    const float *vector, *second;  // Hadamard: the signs before and after.
    Sink out;
    float number;  // A norm's epsilon.
    int size;      // Of `vector`, which may be 1; or of Hadamard's runs.
    RowNorm *guesses;  // A folded norm that starts from this norm's factor.
};

struct Job {
    Source source;
    Stage stages[4];
    int width;
};

DEVICE constexpr int kind_of(int stage) {
    return stage == 0   ? int(STAGE_0)
           : stage == 1 ? int(STAGE_1)
           : stage == 2 ? int(STAGE_2)
                        : STAGE_3;
}

DEVICE int first_column() { return 8 * (blockIdx.y * blockDim.x + threadIdx.x); }

DEVICE Eight read_source(const Source &source, int width) {
    const u64 row = blockIdx.x;
    const int column = first_column();
    if (SOURCE == ROWS)
        return {source.x + (source.order ? source.order[row] : row) * source.pitch, column, width};
    Eight values;
    if (SOURCE == COLUMNS) {
        UNROLL for (int i = 0; i < 8; ++i) {
            if (column + i >= width) continue;
            const int at = source.order ? source.order[column + i] : column + i;
            values[i] = at < source.count
                            ? source.x[row * source.pitch + at]
                            : source.second[row * (width - source.count) + at - source.count];
        }
        return values;
    }
    UNROLL for (int first = 0; first < CHOICES; first += AT_ONCE) {
        Eight outputs[AT_ONCE];
        Choice choices[AT_ONCE];
        UNROLL for (int n = 0; n < AT_ONCE && first + n < CHOICES; ++n) {
            const u64 choice = row * CHOICES + first + n;
            choices[n] = source.choices[choice];
            outputs[n] = {source.x + choice * width, column, width};
        }
        UNROLL for (int n = 0; n < AT_ONCE && first + n < CHOICES; ++n)
            UNROLL for (int i = 0; i < 8; ++i)
                if (choices[n].place >= 0)
                    values[i] = fmaf(choices[n].weight, outputs[n][i], values[i]);
    }
    return values;
}

// Returns the factor. Columns past the row's end must be zero.
DEVICE float normalise(Eight &values, int width, float epsilon, bool centred) {
    if (centred) {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < 8; ++i) sum += values[i];
        const float mean = block_sum(sum) / width;
        UNROLL for (int i = 0; i < 8; ++i) values[i] -= first_column() + i < width ? mean : 0.0f;
    }
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(values[i], values[i], squares);
    const float factor = rsqrtf(block_sum(squares) / width + epsilon);
    UNROLL for (int i = 0; i < 8; ++i) values[i] *= factor;
    return factor;
}

// Butterflies within a thread, then within a warp, then through shared memory.
DEVICE void hadamard(Eight &values, int size) {
    UNROLL for (int distance = 1; distance < 8; distance *= 2)
        UNROLL for (int i = 0; i < 8; ++i)
            if (distance < size && !(i & distance)) {
                const float a = values[i], b = values[i + distance];
                values[i] = a + b, values[i + distance] = a - b;
            }
    const auto butterfly = [&](int i, int distance, float other) {
        values[i] = threadIdx.x & distance ? other - values[i] : other + values[i];
    };
    UNROLL for (int distance = 1; distance < 32; distance *= 2)
        if (8 * distance < size)
            UNROLL for (int i = 0; i < 8; ++i)
                butterfly(i, distance, __shfl_xor_sync(WARP, values[i], distance));
    auto exchange = reinterpret_cast<float (*)[THREADS]>(dynamic_shared());
    for (int distance = 32; 8 * distance < size; distance *= 2) {
        __syncthreads();
        UNROLL for (int i = 0; i < 8; ++i) exchange[i][threadIdx.x] = values[i];
        __syncthreads();
        UNROLL for (int i = 0; i < 8; ++i)
            butterfly(i, distance, exchange[i][threadIdx.x ^ distance]);
    }
}

// One thread's columns of what a stage reads.
struct Inputs {
    Eight vector, second, other;

    DEVICE void read_weights(int kind, const Stage &stage, int width) {
        if (kind == HADAMARD) second = {stage.second, first_column(), width};
        if (kind < FUNCTIONS && stage.size == 1)
            UNROLL for (int i = 0; i < 8; ++i) vector[i] = stage.vector[0];
        else
            vector = {stage.vector, first_column(), width};
    }

    DEVICE void apply(int kind, const Stage &stage, int width, Eight &values) {
        if (kind == HADAMARD) {
            UNROLL for (int i = 0; i < 8; ++i) values[i] *= vector[i];
            hadamard(values, stage.size);
            UNROLL for (int i = 0; i < 8; ++i) values[i] *= second[i] * rsqrtf(stage.size);
        } else if (kind >= FUNCTIONS) {
            second = {stage.second, first_column(), width};  // Too rare to hold registers for.
            const float factor = normalise(values, width, stage.number, kind == LAYER_NORM);
            if (stage.guesses && threadIdx.x == 0) stage.guesses[blockIdx.x].begin(factor);
            UNROLL for (int i = 0; i < 8; ++i)
                values[i] = fmaf(values[i], vector[i], second[i]) + other[i];
        } else {
            UNROLL for (int i = 0; i < 8; ++i) {
                const float y = other[i] + vector[i] + stage.number;
                values[i] = first_column() + i < width ? combine(kind, values[i], y) : 0.0f;
            }
        }
    }
};

KERNEL void __launch_bounds__(THREADS) row_ops(const __grid_constant__ Job job, Lookahead ahead) {
    admit_next_kernel();
    if (ahead.takes_block()) return;
    Inputs inputs[4];
    UNROLL for (int s = 0; s < 4; ++s)
        if (kind_of(s) != NO_STAGE) inputs[s].read_weights(kind_of(s), job.stages[s], job.width);
    await_earlier_kernels();

    Eight values = read_source(job.source, job.width);
    UNROLL for (int s = 0; s < 4; ++s)
        if (kind_of(s) != NO_STAGE && job.stages[s].other)
            inputs[s].other = {job.stages[s].other + u64(blockIdx.x) * job.width, first_column(),
                               job.width};
    UNROLL for (int s = 0; s < 4; ++s) {
        if (kind_of(s) == NO_STAGE) return;
        inputs[s].apply(kind_of(s), job.stages[s], job.width, values);
        job.stages[s].out.store(blockIdx.x, first_column(), job.width, values);
    }
}
