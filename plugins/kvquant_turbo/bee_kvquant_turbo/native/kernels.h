// Every kernel, for the instruction set whose file includes this one.
#include "attend.h"
#include "encode.h"

const turbo_kernels KERNELS = {
    .encode_keys = encode_keys,
    .encode_values = encode_values,
    .decode_keys = decode_keys,
    .decode_values = decode_values,
    .prepare = prepare,
    .score = score,
    .accumulate = accumulate,
};
