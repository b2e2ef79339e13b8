"""Media encoders: they turn an image into rows of a prompt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import attrs

from .arrays import Floats, Ints
from .backend import Runner
from .model import Model, Vocabulary
from .options import Settings
from .program import Program


@attrs.frozen(eq=False)
class Picture:
    """An image laid out as prompt rows. Encoding waits, as the prompt cache may spare it."""

    digest: bytes  # Of the content: equal digests promise equal embeddings.
    tokens: Ints  # The model's marker tokens, and -1 for each embedded row.
    embed: Callable[[], Floats]  # One row for each -1. Called on the thread that steps the engine.
    # [len(tokens), 3] RoPE coordinates, from 0 at the first row; None counts rows like text.
    # The text that follows goes on from the highest coordinate.
    coordinates: Ints | None = None


class MediaEncoder(Protocol):
    def prepare(self, data: bytes) -> Picture:
        """Read an image file's bytes, on any thread. Raises RequestError for a bad one."""


@attrs.frozen(eq=False)
class MediaContext:
    settings: Settings
    target: Model
    vocabulary: Vocabulary


@attrs.frozen(eq=False)
class MediaPlan:
    """Core sizes `program` and loads it, then calls `open`."""

    program: Program
    open: Callable[[Runner], MediaEncoder]
    # Run on the CPU, wherever the target runs.
    on_host: bool = attrs.field(default=False, kw_only=True)
    # Needed beside the program: pixels and embeddings.
    host_bytes: int = attrs.field(default=0, kw_only=True)


@attrs.frozen
class MediaType:
    name: str
    summary: str
    plan: Callable[[MediaContext], MediaPlan | None]  # None: the settings ask for no such encoder.
