"""The sampler's loops over logits. The filters follow llama.cpp's rules."""

import numpy as np

from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN, exp, fabs, isfinite, isnan, log, nextafterf
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy


cdef extern from "logits.h" nogil:
    float bee_largest(const float *x, int count)
    int bee_count_from(const float *x, int count, float floor)
    int bee_keep_from(float *x, const int *ids, int count, float floor, int *kept)
    double bee_exponentials(
        const float *x, int count, float top, float scale, float floor, double *weights
    )
    double bee_deviation(const float *x, int count, float top)


cdef enum:
    BLOCK = 64
    FEW = 256  # Up to so many candidates are kept sorted, and weighed in double precision.
    BUCKETS = 256
    STRETCH = 2048  # Of a long list, a draw stores the weights of only so many.


def uniform(uint64_t seed, uint64_t position, uint64_t stream=0):
    """A number in [0, 1) that depends on its arguments alone, so drafting cannot shift it."""
    return (_mix(_mix(_mix(seed) ^ position) ^ stream) >> 11) / <double>(1ULL << 53)


cdef inline uint64_t _mix(uint64_t x) noexcept nogil:
    # SplitMix64's output function.
    x += 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


def log_totals(const float[:, ::1] rows, const float[:] largest):
    """log(sum(exp(row))) of each row, given its largest value."""
    result = np.empty(rows.shape[0], np.float32)
    cdef float[::1] totals = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(rows.shape[0]):
            totals[row] = largest[row] + log(
                bee_exponentials(&rows[row, 0], rows.shape[1], largest[row], 1, -FLT_MAX, NULL)
            )
    return result


def top_k(const float[:, :] rows, int k):
    """Ids and values, largest first. Ties go to the lower column, and NaN counts as -inf."""
    if rows.shape[1] > 1 and rows.strides[1] != sizeof(float):
        rows = np.ascontiguousarray(rows)
    k = min(k, rows.shape[1])
    ids_array = np.empty((rows.shape[0], k), np.int32)
    values_array = np.empty((rows.shape[0], k), np.float32)
    cdef int[:, ::1] ids = ids_array
    cdef float[:, ::1] values = values_array
    cdef Py_ssize_t row
    if k > 0:
        with nogil:
            for row in range(rows.shape[0]):
                _select(&rows[row, 0], rows.shape[1], k, &ids[row, 0], &values[row, 0])
    return ids_array, values_array


cdef void _select(const float *row, int width, int k, int *ids, float *values) noexcept nogil:
    cdef int start = k, column, beaten
    cdef float floor
    for column in range(k):
        _insert(ids, values, column, column, row[column] if row[column] == row[column] else -INFINITY)
    while start < width:
        floor = values[k - 1]
        beaten = 1
        if start + BLOCK <= width:
            # Nearly every block holds nothing new, and this test of it vectorises.
            beaten = 0
            for column in range(BLOCK):
                beaten |= row[start + column] > floor
        if beaten:
            for column in range(start, min(start + BLOCK, width)):
                if row[column] > values[k - 1]:
                    _insert(ids, values, k - 1, column, row[column])
        start += BLOCK


cdef inline void _insert(int *ids, float *values, int place, int column, float value) noexcept nogil:
    while place > 0 and values[place - 1] < value:
        ids[place], values[place] = ids[place - 1], values[place - 1]
        place -= 1
    ids[place], values[place] = column, value


def draw(const double[::1] weights, double point):
    """The index at `point`, in [0, 1), of the weights laid end to end."""
    cdef double total = 0
    cdef Py_ssize_t index
    for index in range(weights.shape[0]):
        total += weights[index]
    point *= total
    return _find(&weights[0], weights.shape[0], &point)


cdef int _find(const double *weights, int count, double *point) noexcept:
    """The weight at `point`, or the last that is not 0. `point` becomes the place within it."""
    cdef int index = 0
    while index < count - 1 and weights[index] <= point[0]:
        point[0] -= weights[index]
        index += 1
    while index and not weights[index]:
        index -= 1
        point[0] += weights[index]
    return index


def repeat_lengths(const int[::1] recent, int shortest):
    """Each token that once followed the present suffix, and how long that match was.

    It is the Z algorithm on the reversed text, so a text of one repeated token costs no more.
    """
    cdef Py_ssize_t count = recent.shape[0], last = count - 1, back, left = 0, right = 0, found = 0
    cdef int length
    cdef int[::1] matches = np.empty(count + 1, np.int32)
    result = np.empty((2, count), np.int32)
    cdef int[:, ::1] pairs = result
    for back in range(1, count):
        length = min(matches[back - left], right - back) if back < right else 0
        while back + length < count and recent[last - length] == recent[last - back - length]:
            length += 1
        matches[back] = length
        if back + length > right:
            left, right = back, back + length
        if length >= shortest and recent[count - back] >= 0:
            pairs[0, found], pairs[1, found] = recent[count - back], length
            found += 1
    return result[0, :found], result[1, :found]


include "candidates.pxi"
