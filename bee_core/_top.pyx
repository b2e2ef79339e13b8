"""The k largest values of each row, in one pass over it."""

import numpy as np

from libc.math cimport INFINITY

cdef enum:
    BLOCK = 64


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
