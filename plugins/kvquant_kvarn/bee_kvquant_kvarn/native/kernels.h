// Every kernel, for the instruction set whose file includes this one.
#include <stddef.h>

#include "attend.h"
#include "encode.h"

const kvarn_kernels KERNELS = {encode_keys,   encode_values, decode_keys,
                               decode_values, score,         accumulate};
