"""The target model's passes: it turns each sequence's tokens into one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import attrs
import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.backend import Runner
from ..contracts.batch import Batch, Output, Segment
from ..contracts.errors import RequestError
from ..contracts.media import PICTURE_GRAPH, picture_input
from ..contracts.ops import Attention, Embed
from ..contracts.program import PagedCache, Program
from ..host_rows import HostRows
from ._tree import TokenTree
from .pages import PagePool, PageTable
from .prompt import Prompt

Role = Literal["prefill", "decode"]


@attrs.define(eq=False)
class Slot:
    """A place for one sequence's rolling state, with the pages behind it."""

    number: int
    pages: PageTable
    length: int = 0  # Committed tokens.

    def clear(self) -> None:
        self.pages.reset()
        self.length = 0


class Chunk(NamedTuple):
    """One sequence's tokens in a pass: part of a prompt, or an anchor with its drafts."""

    slot: Slot
    start: int
    tokens: Ints
    coordinates: Ints
    wanted: int  # So many of the last tokens get logits.
    tree: TokenTree | None = None
    embeddings: Floats | None = None

    @classmethod
    def of_tree(cls, slot: Slot, tree: TokenTree, shift: int = 0) -> Chunk:
        """`shift` is the RoPE position minus the cache index."""
        coordinates = tree.coordinates(slot.length + shift)
        return cls(slot, slot.length, tree.tokens, coordinates, tree.size, tree)

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Target:
    def __init__(self, program: Program, runner: Runner) -> None:
        assert isinstance(program.cache, PagedCache)
        self.limits = program.limits
        self.runner = runner
        self.pool = PagePool(program.cache.pages)
        self.slots = [Slot(n, PageTable(program, self.pool)) for n in range(self.limits.slots)]
        graph = program.graphs.get(PICTURE_GRAPH)
        self._picture_ops = graph.ops if graph else ()
        self._whole_pictures = any(
            isinstance(op, Attention) and not op.causal for op in self._picture_ops
        )

    def settled_pages(self, length: int) -> int:
        """How many pages a checkpoint of so many tokens holds."""
        return self.slots[0].pages.settled_count(length)

    def needs_own_pass(self, slot: Slot, prompt: Prompt) -> bool:
        """Whether the prompt's next rows are a picture's, and run through a graph of their own."""
        return bool(self._picture_ops) and bool(prompt.tokens[slot.length] < 0)

    def next_chunk(self, slot: Slot, prompt: Prompt, stop: int, first_wanted: int) -> Chunk:
        """As much of a prompt, up to `stop`, as a pass can take. Logits begin at `first_wanted`.

        A picture that must not be cut may reach beyond `stop`.
        """
        start, limits = slot.length, self.limits
        first_wanted = max(start, first_wanted)
        stop = min(stop, start + limits.prefill_rows, first_wanted + limits.wanted_rows)
        if self._picture_ops:
            embedded = prompt.tokens[start:] < 0
            run_end = start + int(np.argmax(np.append(embedded != embedded[0], True)))
            stop = run_end if embedded[0] and self._whole_pictures else min(stop, run_end)
            if stop - first_wanted > limits.wanted_rows:
                raise RequestError(
                    "This model reads an image in one pass, which has no room for the logits of "
                    f"all its rows. Ask for those from row {stop} on."
                )
        tokens, coordinates = prompt.tokens[start:stop], prompt.coordinates[start:stop]
        wanted = max(0, stop - first_wanted)
        return Chunk(slot, start, tokens, coordinates, wanted, None, prompt.embeddings(start, stop))

    def forward(self, role: Role, chunks: Sequence[Chunk]) -> Output:
        """Run the chunks, trees first. Those of prompts commit; for trees, `commit` must follow."""
        segments, wanted, rows = [], list[int](), 0
        for chunk in chunks:
            slot, tree, count = chunk.slot, chunk.tree, len(chunk.tokens)
            if tree is None:
                parents, seal = None, slot.pages.seal(chunk.stop - 1)
            else:
                # A lone anchor is certain to be kept, so it commits as it runs.
                parents = tree.parents if count > 1 else None
                seal = slot.pages.seal(chunk.start, tree.depth)
            prompt = tree is None and role == "decode"
            pages = slot.pages.ids
            segments.append(
                Segment(slot.number, chunk.start, count, parents, pages, seal, prompt=prompt)
            )
            rows += count
            wanted += range(rows - chunk.wanted, rows)
        images = [chunk.embeddings for chunk in chunks if chunk.embeddings is not None]
        batch = Batch(
            role,
            segments,
            np.concatenate([chunk.tokens for chunk in chunks]),
            np.concatenate([chunk.coordinates for chunk in chunks]),
            np.array(wanted, np.int32),
            embeddings=np.concatenate(images) if images else None,
        )
        if images and self._picture_ops:
            batch = self._for_picture_graph(batch, images[0])
        output = self.runner.forward(batch)
        for chunk in chunks:
            if chunk.tree is None:
                chunk.slot.length = chunk.stop
        return output

    def _for_picture_graph(self, batch: Batch, rows: Floats) -> Batch:
        width = next(op.out.width for op in self._picture_ops if isinstance(op, Embed))
        first, *further = map(np.ascontiguousarray, np.hsplit(rows, rows.shape[1] // width))
        inputs = {picture_input(n): HostRows(each) for n, each in enumerate(further, start=1)}
        return attrs.evolve(batch, graph=PICTURE_GRAPH, embeddings=first, inputs=inputs)

    def commit(self, trees: Sequence[Chunk], paths: Sequence[Sequence[int]]) -> None:
        """Keep one path of each tree, from its anchor down."""
        drafted: dict[int, Sequence[int]] = {}
        for chunk, path in zip(trees, paths, strict=True):
            chunk.slot.length += len(path)
            if len(chunk.tokens) > 1:
                drafted[chunk.slot.number] = path
        if drafted:
            self.runner.commit(drafted)
