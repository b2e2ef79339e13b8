"""A digest of all that gives a saved prompt's bytes their meaning.

It is taken from the programs themselves, so an option that changes the arithmetic changes it too,
whichever plugin added that option. Sizes that only say how much fits are left out.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import attrs
import numpy as np

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.program import Encoding, Limits, PagedCache
from bee_core.contracts.prompt_store import PromptStoreContext
from bee_core.contracts.weights import Weight

_SAMPLE_BYTES = 256  # Of each weight.


def identity(context: PromptStoreContext) -> str:
    device = re.sub(r"\d+ threads?( \(\d+ in prefill\))?", "", context.device)
    versions = version("bee-core"), sorted(context.versions.items())
    model = Path(context.settings["model"]).stat()
    parts = [device, versions, list(context.strategies), model.st_size, model.st_mtime_ns]
    for program in context.programs:
        cache = program.cache
        if isinstance(cache, PagedCache):
            shape = _ring(program.limits, cache.tail), cache.tail, program.cache_groups()
        else:
            shape = _ring(program.limits, cache.tokens), cache.tokens, ()
        parts += [program.graphs, shape]
    digest = hashlib.sha256()
    for piece in _pieces(parts):
        digest.update(piece + b"\0")
    return digest.hexdigest()[:16]


def _ring(limits: Limits, kept: int) -> tuple[int, int, int]:
    """What may shape a snapshot. A context beyond twice the largest window cannot."""
    window = kept + PAGE_TOKENS + limits.prefill_rows + limits.draft_rows
    return limits.prefill_rows, limits.draft_rows, min(limits.context, 2 * window)


def _pieces(value: object) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    if isinstance(value, Weight):
        yield f"{value.type} {value.shape}".encode()
        yield value.storage.view(value.offset, min(value.nbytes, _SAMPLE_BYTES)).tobytes()
    elif isinstance(value, Encoding):
        yield f"{value.codec} {value.format.nbytes} {value.kernels is None}".encode()
        if isinstance(value.kernels, str):  # A GPU's fragment orders a page's bytes.
            yield value.kernels.encode()
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, str | int | float | np.generic):
        yield str(value).encode()
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
    elif attrs.has(kind := type(value)):
        yield from _pieces([getattr(value, field.name) for field in attrs.fields(kind)])
