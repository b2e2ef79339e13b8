"""The C kernels of the built-in cache types, as the capsules that the CPU backend takes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int8_t
from libc.string cimport memset

from ..cpu import codec_abi


cdef extern from "kernels/codecs.h":
    ctypedef struct block_type:
        int bits, has_minimum, is_uneven
        int8_t levels[256]

    ctypedef struct codec_kernels:
        void *encode_keys
        void *encode_values
        void *decode_keys
        void *decode_values
        void *score
        void *accumulate

    ctypedef struct codec_tables:
        codec_kernels blocks, f32, bf16

    const codec_tables bee_codecs_avx2, bee_codecs_neon, bee_codecs_portable


def block_context(levels):
    cdef block_type described
    memset(&described, 0, sizeof(described))
    described.bits = (len(levels) - 1).bit_length()
    described.has_minimum = min(levels) == 0
    described.is_uneven = max(levels) - min(levels) >= len(levels)
    for code, level in enumerate(levels[:256]):
        described.levels[code] = level
    return (<char *>&described)[:sizeof(described)]


def kernels(str family, context=None):
    found = {}
    add(found, "avx2", &bee_codecs_avx2, family, context)
    add(found, "neon", &bee_codecs_neon, family, context)
    add(found, "portable", &bee_codecs_portable, family, context)
    return found


cdef add(dict found, str isa, const codec_tables *tables, str family, context):
    cdef const codec_kernels *table = (
        &tables.f32 if family == "f32" else &tables.bf16 if family == "bf16" else &tables.blocks
    )
    if table.encode_keys != NULL:
        found[isa] = codec_abi.PageKernels(
            encode=capsule(table.encode_keys, codec_abi.ENCODE),
            encode_values=capsule(table.encode_values, codec_abi.ENCODE),
            decode=capsule(table.decode_keys, codec_abi.DECODE),
            decode_values=capsule(table.decode_values, codec_abi.DECODE),
            score=capsule(table.score, codec_abi.SCORE),
            accumulate=capsule(table.accumulate, codec_abi.ACCUMULATE),
            context=context,
        )


cdef capsule(void *function, bytes signature):
    # A capsule borrows its name, which codec_abi keeps alive.
    return PyCapsule_New(function, signature, NULL) if function != NULL else None
