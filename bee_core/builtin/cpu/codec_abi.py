"""What `CodecKernels.load` returns for the backend "cpu": a `Mapping[str, PageKernels]`.

Its keys are names from `ISAS`. The backend takes the first entry of `FALLBACKS[isa]` that the
mapping has, so a codec may supply "portable" alone. A kernel is a C function in a capsule named
by its signature, spelt as Cython spells a `cdef api` function: a plugin needs no header from core.

Every kernel takes `context` first and `head_dim` second. Kernels run on several threads at once,
without the GIL, with denormal floats flushed to zero, and may use 512 KiB of stack. A page is
aligned to 16 bytes, and 64 bytes beyond its end are readable.
"""

from __future__ import annotations

import attrs

FALLBACKS = {
    "avx512": ("avx512", "avx2", "portable"),  # F, BW, DQ, VL and VNNI.
    "avx2": ("avx2", "portable"),  # With FMA and F16C.
    "neon": ("neon", "portable"),  # With the dot-product extension.
    "portable": ("portable",),
}
ISAS = tuple(FALLBACKS)

# encode(context, head_dim, values, skip, page): `values` is [128][head_dim] finite float16.
ENCODE = b"void (void const *, int, uint16_t const *, int, uint8_t *)"

# decode(context, head_dim, page, values): write [128][head_dim] finite floats.
DECODE = b"void (void const *, int, uint8_t const *, float *)"

# prepare(context, head_dim, query, prepared): turn one query of head_dim floats into the
# `query_bytes` that `score` reads. It runs once for many pages. The query includes the softmax
# scale and is finite.
PREPARE = b"void (void const *, int, float const *, void *)"

# score(context, head_dim, page, ahead, queries, count, scores): scores[i][t] = query i . key t,
# as [count][128]. `queries` are prepared ones, `query_bytes` apart and aligned to 64 if that is a
# multiple of 64; without `prepare` they are [count][head_dim] floats. `ahead` is the page of this
# format that is read next: prefetch it into the second-level cache, a line at a time, while
# working on `page`.
SCORE = b"void (void const *, int, uint8_t const *, uint8_t const *, void const *, int, float *)"

# accumulate(context, head_dim, page, ahead, weights, count, sums):
# sums[i] += sum over t of weights[i][t] * value t. `weights` is [count][128], each from 0 to 1;
# a row's may be all tiny, or all zero. `sums` is [count][head_dim].
ACCUMULATE = (
    b"void (void const *, int, uint8_t const *, uint8_t const *, float const *, int, float *)"
)

MAX_QUERIES = 64  # The largest `count`.

# Not a codec's: `Custom.kernels["cpu"]`. kernel(inputs, out) takes one row of each input.
CUSTOM_OP = b"void (float const *const *, float *)"


@attrs.frozen(eq=False, kw_only=True)
class PageKernels:
    """One page format's kernels for one instruction set.

    Without `score` or `accumulate`, the backend decodes the page and multiplies in float32.
    With them, a query's result must not depend, in any bit, on `count` or on the other queries.
    """

    encode: object
    decode: object
    # Where pages of values are laid out otherwise than pages of keys: `score` sees only keys and
    # `accumulate` only values.
    encode_values: object | None = None
    decode_values: object | None = None
    score: object | None = None
    accumulate: object | None = None
    prepare: object | None = None
    query_bytes: int = 0
    # A contiguous buffer, such as a codebook, whose address each kernel receives. None is NULL.
    context: object | None = None


@attrs.frozen
class WindowCopy:
    """What the f16 codec's `load` returns: its pages are plain copies of the window's blocks."""
