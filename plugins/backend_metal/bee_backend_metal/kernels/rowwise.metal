// Copies and element-wise arithmetic. Grid (rows, groups of 1,024 columns), 128 threads.

#include "common.h"
#include "activations.h"

#define ROW_THREADS 128
#define GROUP_COLUMNS 1024

struct Copying {
    uint width;
    uint x_width;
    uint x_column;
    uint out_width;
    uint out_column;
    uint picks;  // Whether row r comes from row wanted[r].
};

kernel void copy_rows(constant Copying& args [[buffer(0)]],
                      device const float* x [[buffer(1)]],
                      device const uint* wanted [[buffer(2)]],
                      device float* out [[buffer(3)]],
                      uint3 place [[threadgroup_position_in_grid]],
                      uint index [[thread_index_in_threadgroup]]) {
    ulong row = args.picks != 0 ? wanted[place.x] : place.x;
    device const float* source = x + row * args.x_width + args.x_column;
    device float* target = out + ulong(place.x) * args.out_width + args.out_column;
    uint first = place.y * GROUP_COLUMNS, stop = min(first + GROUP_COLUMNS, args.width);
    for (uint c = first + index; c < stop; c += ROW_THREADS) target[c] = source[c];
}

#define MULTIPLY 0
#define ADD 1
#define MINIMUM 2
#define MAXIMUM 3
#define SOFT_CAP 4

struct Combining {
    uint width;
    uint activation;  // Of x, beforehand.
    uint operation;
    uint y_row_step;  // In floats. With both steps 0, y is one number.
    uint y_column_step;
};

inline float operate(uint operation, float x, float y) {
    if (operation == ADD) return x + y;
    if (operation == MINIMUM) return min(x, y);
    if (operation == MAXIMUM) return max(x, y);
    if (operation == SOFT_CAP) return y * precise::tanh(clamp(x / y, -20.0f, 20.0f));
    return x * y;
}

kernel void combine(constant Combining& args [[buffer(0)]],
                    device const float* x [[buffer(1)]],
                    device const float* y [[buffer(2)]],
                    device float* out [[buffer(3)]],
                    uint3 place [[threadgroup_position_in_grid]],
                    uint index [[thread_index_in_threadgroup]]) {
    ulong row = place.x;
    uint first = place.y * GROUP_COLUMNS, stop = min(first + GROUP_COLUMNS, args.width);
    for (uint c = first + index; c < stop; c += ROW_THREADS) {
        float own = activate(x[row * args.width + c], args.activation);
        float other = y[row * args.y_row_step + c * args.y_column_step];
        out[row * args.width + c] = operate(args.operation, own, other);
    }
}
