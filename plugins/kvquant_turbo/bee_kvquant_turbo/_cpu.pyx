"""The C kernels, as the capsules that Bee's CPU backend takes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int8_t
from libc.string cimport memset

from bee_core.builtin.cpu import codec_abi


cdef extern from "turbo.h":
    enum: RUN, MAX_LEVELS, MAX_GAINS

    ctypedef struct turbo_codebook:
        int bits, has_trellis, block, gain_count
        float gains[MAX_GAINS]
        float deviation
        int8_t levels[MAX_LEVELS]

    ctypedef struct turbo_query:
        pass

    ctypedef struct turbo_kernels:
        void *encode_keys
        void *encode_values
        void *decode_keys
        void *decode_values
        void *prepare
        void *score
        void *accumulate

    const turbo_kernels turbo_avx512, turbo_avx2, turbo_neon, turbo_portable


def context(int bits, int block, levels, float deviation, gains):
    cdef turbo_codebook book
    if len(levels) > MAX_LEVELS or len(gains) > MAX_GAINS:
        raise ValueError("the kernels have no room for so many levels or gains")
    memset(&book, 0, sizeof(book))
    book.bits, book.block, book.deviation = bits, block, deviation
    book.has_trellis = len(levels) > 1 << bits
    book.gain_count = len(gains)
    for index, gain in enumerate(gains):
        book.gains[index] = gain
    for index, level in enumerate(levels):
        book.levels[index] = int(level)
    return (<char *>&book)[:sizeof(book)]


def kernels(context, int head_dim):
    tables = {
        "avx512": wrap(&turbo_avx512, context, head_dim),
        "avx2": wrap(&turbo_avx2, context, head_dim),
        "neon": wrap(&turbo_neon, context, head_dim),
        "portable": wrap(&turbo_portable, context, head_dim),
    }
    return {isa: table for isa, table in tables.items() if table is not None}


cdef wrap(const turbo_kernels *table, context, int head_dim):
    if table.score == NULL:
        return None
    return codec_abi.PageKernels(
        encode=capsule(table.encode_keys, codec_abi.ENCODE),
        decode=capsule(table.decode_keys, codec_abi.DECODE),
        encode_values=capsule(table.encode_values, codec_abi.ENCODE),
        decode_values=capsule(table.decode_values, codec_abi.DECODE),
        prepare=capsule(table.prepare, codec_abi.PREPARE),
        score=capsule(table.score, codec_abi.SCORE),
        accumulate=capsule(table.accumulate, codec_abi.ACCUMULATE),
        query_bytes=head_dim // RUN * sizeof(turbo_query),
        context=context,
    )


cdef capsule(void *function, bytes signature):
    # A capsule borrows its name, which codec_abi keeps alive.
    return PyCapsule_New(function, signature, NULL)
