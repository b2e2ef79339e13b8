// Vector types of LANES 32-bit lanes, and the operations that need no particular instruction.
//
// An instruction set's file adds these:
//   look_up(table, indices)  Each byte picks one of 16, from a table that repeats every 16 bytes.
//   dot8(sums, u0, s0, u1, s1)  Adds eight products of bytes to each lane. Those of u0 and u1 are
//                            0 to 127, those of s0 and s1 within +-63, so the sum of any four
//                            fits 16 bits and signed multipliers agree with unsigned ones.
//   load_halves, multiply_add, larger, smaller_shorts
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#define VECTOR(type) type __attribute__((vector_size(4 * LANES)))
typedef VECTOR(uint8_t) bytes;
typedef VECTOR(int16_t) shorts;
typedef VECTOR(uint16_t) unsigned_shorts;
typedef VECTOR(uint32_t) words;
typedef VECTOR(int32_t) ints;
typedef VECTOR(float) floats;

// The vector at any address, to be read or written.
#define AT(type, address) \
    (((struct __attribute__((packed, may_alias)) { type at; } *)(address))->at)

INLINE words all_words(uint32_t value) { return value + (words){0}; }
INLINE floats all_floats(float value) { return value - (floats){0}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }
INLINE ints truncated(floats values) { return __builtin_convertvector(values, ints); }
INLINE floats absolute(floats values) { return (floats)((words)values & 0x7FFFFFFF); }

typedef float four_floats __attribute__((vector_size(16)));
typedef union {
    floats whole;
    four_floats parts[LANES / 4];
} quartered;

INLINE float sum_of_lanes(floats values) {
    quartered split = {values};
    four_floats sums = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) sums += split.parts[part];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// For lanes that are not negative, whose bits order as integers do.
INLINE float largest_lane(floats values) {
    ints bits = (ints)values;
    int32_t most = 0;
    for (int lane = 0; lane < LANES; lane++) most = bits[lane] > most ? bits[lane] : most;
    float largest;
    memcpy(&largest, &most, sizeof largest);
    return largest;
}
