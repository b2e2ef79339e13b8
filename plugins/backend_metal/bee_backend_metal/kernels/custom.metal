// A plugin's own op. Grid (rows), 32 threads. docs/metal.md describes its fragment.
//
// The host supplies INPUTS, their widths WIDTH_0 to WIDTH_3, and the output's WIDTH.

#include "common.h"

namespace custom {
#include "op_fragment"
}

struct Applying {
    uint unused;
};

kernel void custom_op(constant Applying& args [[buffer(0)]],
                      device const float* x0 [[buffer(1)]],
                      device const float* x1 [[buffer(2)]],
                      device const float* x2 [[buffer(3)]],
                      device const float* x3 [[buffer(4)]],
                      device float* out [[buffer(5)]],
                      uint3 place [[threadgroup_position_in_grid]],
                      uint lane [[thread_index_in_simdgroup]]) {
    ulong row = place.x;
    custom::apply(x0 + row * WIDTH_0,
#if INPUTS > 1
                  x1 + row * WIDTH_1,
#endif
#if INPUTS > 2
                  x2 + row * WIDTH_2,
#endif
#if INPUTS > 3
                  x3 + row * WIDTH_3,
#endif
                  out + row * WIDTH, lane);
}
