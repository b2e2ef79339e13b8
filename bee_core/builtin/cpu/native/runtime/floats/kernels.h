// Every float kernel, written once. An instruction set's file defines a vocabulary, then includes
// this one:
//
//   TABLE        the name of its bee_floats
//   LANES        floats in a vector
//   WIDE         vectors in a row of a six-query tile, as registers allow
//   vec, ivec    vectors of floats and of uint32, with the compiler's own operators
//   splat, fused (a * b + c), larger, smaller, swap (lane i takes lane i ^ distance),
//   load_halves, store_halves

#include "vector_math.h"

#include "attention_kernels.h"
#include "delta_kernels.h"
#include "row_kernels.h"

const bee_floats TABLE = {
    .dot = dot,
    .scale_add = scale_add,
    .multiply = multiply,
    .norm = norm,
    .activate = activate,
    .convolve = convolve,
    .rotate = rotate,
    .hadamard = hadamard,
    .make_finite = make_finite,
    .to_halves = to_halves,
    .to_floats = to_floats,
    .score = score,
    .accumulate = accumulate,
    .score_rows = score_rows,
    .accumulate_rows = accumulate_rows,
    .weigh = weigh,
    .recall = recall,
    .remember = remember,
};
