"""Media encoders: they turn an image into rows of a prompt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import attrs

from .arrays import Floats, Ints
from .backend import Runner
from .model import Model, Vocabulary
from .ops import Graph
from .options import Settings
from .program import Program

PICTURE_GRAPH = "picture"  # The name of `MediaPlan.picture_graph` in the target's program.


def picture_input(vector: int) -> str:
    """The name of the Input that takes a picture's further vectors, counted from 1."""
    return f"picture {vector}"


@attrs.frozen(eq=False)
class Picture:
    """An image laid out as prompt rows. Encoding waits, as the prompt cache may spare it."""

    digest: bytes  # Of the content: equal digests promise equal embeddings.
    tokens: Ints  # The model's marker tokens, and -1 for each embedded row.
    embed: Callable[[], Floats]  # One row for each -1. Called on the thread that steps the engine.
    # [len(tokens), 3] RoPE coordinates, from 0 at the first row; None counts rows like text.
    # The text that follows goes on from the highest coordinate.
    coordinates: Ints | None = None
    # `embed` in parts, between which other requests advance: None after each, and last the rows.
    embed_in_steps: Callable[[], Iterator[Floats | None]] | None = attrs.field(
        default=None, kw_only=True
    )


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
    # The target's graph as changed for embedded rows, which then have passes of their own. It
    # keeps the target's cache layers and `layer_outputs`. A row may then hold several vectors of
    # the target's width, side by side: Embed takes the first, and `picture_input` names the others.
    picture_graph: Graph | None = attrs.field(default=None, kw_only=True)
    # Where that graph is not causal, a run of embedded rows is never cut. This is the longest.
    whole_rows: int = attrs.field(default=0, kw_only=True)


@attrs.frozen
class MediaType:
    name: str
    summary: str
    plan: Callable[[MediaContext], MediaPlan | None]  # None: the settings ask for no such encoder.
