"""The C kernels, as the capsules that Bee's CPU backend takes."""

from cpython.pycapsule cimport PyCapsule_New

from bee_core.builtin.cpu import codec_abi


cdef extern from "kvarn.h":
    ctypedef struct kvarn_kernels:
        void *encode_keys
        void *encode_values
        void *decode_keys
        void *decode_values
        void *score
        void *accumulate

    const kvarn_kernels kvarn_avx512, kvarn_avx2, kvarn_neon, kvarn_portable


def kernels(context):
    tables = {
        "avx512": wrap(&kvarn_avx512, context),
        "avx2": wrap(&kvarn_avx2, context),
        "neon": wrap(&kvarn_neon, context),
        "portable": wrap(&kvarn_portable, context),
    }
    return {isa: table for isa, table in tables.items() if table is not None}


cdef wrap(const kvarn_kernels *table, context):
    if table.score == NULL:
        return None
    # A capsule borrows its name, which codec_abi keeps alive.
    return codec_abi.PageKernels(
        encode=PyCapsule_New(table.encode_keys, codec_abi.ENCODE, NULL),
        decode=PyCapsule_New(table.decode_keys, codec_abi.DECODE, NULL),
        encode_values=PyCapsule_New(table.encode_values, codec_abi.ENCODE, NULL),
        decode_values=PyCapsule_New(table.decode_values, codec_abi.DECODE, NULL),
        score=PyCapsule_New(table.score, codec_abi.SCORE, NULL),
        accumulate=PyCapsule_New(table.accumulate, codec_abi.ACCUMULATE, NULL),
        context=context,
    )
