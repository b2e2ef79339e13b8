# cython: language_level=3, cdivision=True
"""Rot4's CPU kernels. With `encode` and `decode` alone, the backend does the multiplying."""

from libc.math cimport fabsf, ldexpf
from libc.stdint cimport uint8_t, uint16_t

cdef enum:
    TOKENS = 128


cdef inline float widen(uint16_t half) noexcept nogil:
    cdef int exponent = half >> 10 & 31
    cdef float size = ldexpf((half & 1023) + (1024 if exponent else 0), max(exponent, 1) - 25)
    return -size if half >> 15 else size


cdef api void encode(
    const void *context, int head_dim, const uint16_t *values, int skip, uint8_t *page
) noexcept nogil:
    cdef float *steps = <float *>page
    cdef uint8_t *codes = page + 4 * TOKENS
    cdef int token, i, code
    for token in range(TOKENS):
        steps[token] = 0
        for i in range(token * head_dim, (token + 1) * head_dim):
            steps[token] = max(steps[token], fabsf(widen(values[i])) / 7.5)
        for i in range(token * head_dim, (token + 1) * head_dim):
            code = <int>(widen(values[i]) / max(steps[token], 1e-30) + 8)
            codes[i // 2] = codes[i // 2] | code << 4 if i % 2 else code


cdef api void decode(
    const void *context, int head_dim, const uint8_t *page, float *values
) noexcept nogil:
    cdef const float *steps = <const float *>page
    cdef const uint8_t *codes = page + 4 * TOKENS
    cdef int token, i
    for token in range(TOKENS):
        for i in range(token * head_dim // 2, (token + 1) * head_dim // 2):
            values[2 * i] = steps[token] * ((codes[i] & 15) - <float>7.5)
            values[2 * i + 1] = steps[token] * ((codes[i] >> 4) - <float>7.5)
