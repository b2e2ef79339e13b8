"""The CPU's matrix kernels. The runtime takes them as capsules; see native/weights/weights.h."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int8_t, uint8_t

import numpy as np


cdef extern from "weights/catalog.h" nogil:
    const char *BEE_WEIGHT_KERNELS_CAPSULE

    ctypedef struct bee_matrix:
        const bee_weight_kernels *kernels
        const void *data
        size_t rows
        size_t columns

    ctypedef struct bee_weight_kernels:
        size_t tile_rows
        size_t (*packed_bytes)(const bee_matrix *) noexcept nogil
        void (*pack)(const bee_matrix *, const void *, size_t, size_t) noexcept nogil
        size_t (*input_bytes)(size_t) noexcept nogil
        void (*prepare)(const float *, size_t, void *) noexcept nogil
        size_t (*scratch_bytes)(size_t) noexcept nogil
        void (*multiply)(
            const bee_matrix *, size_t, size_t, const void *, size_t, float *, size_t, void *
        ) noexcept nogil
        void (*read_row)(const bee_matrix *, size_t, float *) noexcept nogil

    ctypedef struct bee_weight_type:
        const char *name
        size_t block_columns
        size_t block_bytes

    const bee_weight_type bee_weight_types[]
    const char *const bee_isa_names[]
    const bee_weight_kernels *bee_find_kernels(int type, const char *isa, int in_place)
    void bee_set_codebook(int type, const int8_t *values, size_t count)


cdef dict _list_types():
    cdef int index = 0
    indices = {}
    while bee_weight_types[index].name:
        indices[bee_weight_types[index].name.decode()] = index
        index += 1
    return indices


cdef dict _TYPE_INDICES = _list_types()
cdef set _codebooks_set = set()

WEIGHT_TYPES = frozenset(_TYPE_INDICES)


def available_isas():
    """The instruction sets that this CPU has kernels for, best first."""
    cdef int index = 0
    names = []
    while bee_isa_names[index]:
        if bee_find_kernels(0, bee_isa_names[index], False):
            names.append(bee_isa_names[index].decode())
        index += 1
    return tuple(names)


def codebook(weight_type):
    """The values behind a type's indices, as signed bytes. Empty for most types."""
    if not weight_type.startswith("IQ") and not weight_type.endswith("FP4"):
        return b""
    from gguf import quants  # Late: it takes a while to import.

    reference = getattr(quants, "IQ4_NL" if weight_type == "IQ4_XS" else weight_type)
    reference.init_grid()
    values = reference.kvalues if reference.grid is None else reference.grid
    return np.asarray(values).astype(np.int8).tobytes()


cdef const bee_weight_kernels *_find(str weight_type, str isa, bint in_place) except NULL:
    if weight_type not in _TYPE_INDICES:
        raise ValueError(f"The CPU has no kernels for the weight type {weight_type}.")
    table = bee_find_kernels(_TYPE_INDICES[weight_type], isa.encode(), in_place)
    if not table:
        raise ValueError(f"This CPU cannot run {isa} kernels; it has {available_isas()}.")
    return table


cdef const bee_weight_kernels *_ready(str weight_type, str isa, bint in_place) except NULL:
    cdef bytes values
    table = _find(weight_type, isa, in_place)
    if weight_type not in _codebooks_set:
        values = codebook(weight_type)
        bee_set_codebook(_TYPE_INDICES[weight_type], <const int8_t *><char *>values, len(values))
        _codebooks_set.add(weight_type)
    return table


def kernels(weight_type, isa, in_place=False):
    """A capsule that holds a `const bee_weight_kernels *`."""
    table = _ready(weight_type, isa, in_place)
    return PyCapsule_New(<void *>table, BEE_WEIGHT_KERNELS_CAPSULE, NULL)


def packed_bytes(weight_type, size_t rows, size_t columns):
    """The size of a packed matrix, which is the same for every instruction set."""
    cdef bee_matrix matrix = bee_matrix(_find(weight_type, "portable", False), NULL, rows, columns)
    return matrix.kernels.packed_bytes(&matrix)


cdef uint8_t[::1] _aligned(size_t size):
    spare = np.empty(size + 128, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size + 1]  # Never empty, so that it has a first byte.


cdef class Matrix:
    """One matrix on one thread, for tests and measurements. `stored` is [rows, bytes per row]."""

    cdef bee_matrix matrix
    cdef const uint8_t[::1] data

    def __init__(self, weight_type, const uint8_t[:, ::1] stored, isa, in_place=False):
        table = _ready(weight_type, isa, in_place)
        cdef bee_weight_type described = bee_weight_types[<int>_TYPE_INDICES[weight_type]]
        cdef size_t rows = stored.shape[0], row_bytes = stored.shape[1]
        if not rows or not row_bytes or row_bytes % described.block_bytes:
            raise ValueError(f"{rows} rows of {row_bytes} bytes are no {weight_type} matrix.")
        columns = row_bytes // described.block_bytes * described.block_columns
        self.matrix = bee_matrix(table, NULL, rows, columns)
        if table.pack:
            self.data = _aligned(table.packed_bytes(&self.matrix))
        else:
            self.data = np.asarray(stored).reshape(-1)
        self.matrix.data = &self.data[0]
        if table.pack:
            table.pack(&self.matrix, &stored[0, 0], 0, rows)

    def multiply(self, const float[:, ::1] inputs, size_t tiles_per_call=0):
        """`inputs @ weights.T`, in one call or so many tiles of output rows at a time."""
        table = self.matrix.kernels
        cdef size_t rows = self.matrix.rows, columns = self.matrix.columns, count = inputs.shape[0]
        if <size_t>inputs.shape[1] != columns:
            raise ValueError(f"The inputs have {inputs.shape[1]} columns, not {columns}.")
        cdef size_t stride = table.input_bytes(columns), i, begin = 0, end
        cdef size_t step = tiles_per_call * table.tile_rows or rows
        cdef uint8_t[::1] prepared = _aligned(count * stride)
        cdef uint8_t[::1] scratch = _aligned(table.scratch_bytes(columns))
        result = np.empty((count, rows), np.float32)
        cdef float[:, ::1] out = result
        with nogil:
            for i in range(count):
                table.prepare(&inputs[i, 0], columns, &prepared[i * stride])
            while count and begin < rows:
                end = min(begin + step, rows)
                table.multiply(
                    &self.matrix, begin, end, &prepared[0], count, &out[0, 0], rows, &scratch[0]
                )
                begin = end
        return result

    def floats(self):
        """Every weight as float32."""
        result = np.empty((self.matrix.rows, self.matrix.columns), np.float32)
        cdef float[:, ::1] out = result
        cdef size_t row
        for row in range(self.matrix.rows):
            self.matrix.kernels.read_row(&self.matrix, row, &out[row, 0])
        return result
