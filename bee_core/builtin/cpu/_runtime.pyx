"""The CPU backend's native runtime. Its parts, one class to a file, are under bindings/."""

import threading

import numpy as np

from ...contracts import ops
from ...contracts.errors import ConfigError
from ...contracts.program import PagedCache
from . import codec_abi

from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, realloc

include "bindings/native.pxi"


cdef void *_address(uintptr_t number) noexcept:
    return <void *>number


cdef void *_function(capsule, bytes signature) except? NULL:
    if capsule is None:
        return NULL
    if not PyCapsule_IsValid(capsule, signature):
        raise ConfigError(
            f"A plugin's CPU kernel is {capsule!r} where a capsule named {signature.decode()!r} "
            "is needed. Update the plugin."
        )
    return PyCapsule_GetPointer(capsule, signature)


cdef bee_matrix _matrix(kernels, const void *data, size_t rows, size_t columns) except *:
    cdef void *table = PyCapsule_GetPointer(kernels, BEE_WEIGHT_KERNELS_CAPSULE)
    return bee_matrix(<const bee_weight_kernels *>table, data, rows, columns)


def packed_bytes(kernels, size_t rows, size_t columns):
    """0 for kernels that read a matrix in place."""
    cdef bee_matrix matrix = _matrix(kernels, NULL, rows, columns)
    return matrix.kernels.packed_bytes(&matrix) if matrix.kernels.pack else 0


include "bindings/pool.pxi"
include "bindings/cache.pxi"
include "bindings/plan.pxi"
include "bindings/executor.pxi"
