// Every kernel, for the instruction set whose file includes this one.
#include "block_attend.h"
#include "block_encode.h"
#include "floats.h"

const codec_tables TABLES = {
    .blocks = {encode_keys, encode_values, decode_keys, decode_values, score, accumulate},
    .f32 = {encode_f32, encode_f32, decode_f32, decode_f32},
    .bf16 = {encode_bf16, encode_bf16, decode_bf16, decode_bf16},
};
