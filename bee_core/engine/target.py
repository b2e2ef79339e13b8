"""The target model's passes: it turns slots and token trees into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.backend import Runner
from ..contracts.batch import Batch, Output, Segment, text_coordinates
from ..contracts.program import PagedCache, Program
from ._tree import TokenTree
from .pages import PagePool, PageTable


@attrs.define(eq=False)
class Slot:
    """A place for one sequence's rolling state, with the pages behind it."""

    number: int
    pages: PageTable
    length: int = 0  # Committed tokens.

    def clear(self) -> None:
        self.pages.reset()
        self.length = 0


class Verification(NamedTuple):
    slot: Slot
    tree: TokenTree
    shift: int = 0  # RoPE position minus cache index.


class Target:
    def __init__(self, program: Program, runner: Runner) -> None:
        assert isinstance(program.cache, PagedCache)
        self.limits = program.limits
        self.runner = runner
        self.pool = PagePool(program.cache.pages)
        self.slots = [Slot(n, PageTable(program, self.pool)) for n in range(self.limits.slots)]

    def prefill(
        self,
        slot: Slot,
        tokens: Ints,
        wanted: int = 0,
        coordinates: Ints | None = None,
        embeddings: Floats | None = None,
    ) -> Output:
        """Run and commit a chunk of prompt, with logits for its last `wanted` rows."""
        start, count = slot.length, len(tokens)
        if coordinates is None:
            coordinates = text_coordinates(np.arange(start, start + count))
        seal = slot.pages.seal(start + count - 1)
        segment = Segment(slot.number, start, count, None, slot.pages.ids, seal)
        rows = np.arange(count - wanted, count, dtype=np.int32)
        batch = Batch("prefill", [segment], tokens, coordinates, rows, embeddings=embeddings)
        output = self.runner.forward(batch)
        slot.length += count
        return output

    def verify(self, trees: Sequence[Verification]) -> Output:
        """Run one tree for each sequence, with logits for every node. `commit` must follow."""
        segments, positions = [], []
        for slot, tree, shift in trees:
            seal = slot.pages.seal(slot.length, tree.depth)
            # A lone anchor is certain to be kept, so it commits as it runs.
            parents = tree.parents if tree.size > 1 else None
            segments.append(
                Segment(slot.number, slot.length, tree.size, parents, slot.pages.ids, seal)
            )
            positions.append(tree.depths + (slot.length + shift))
        tokens = np.concatenate([each.tree.tokens for each in trees])
        coordinates = text_coordinates(np.concatenate(positions))
        wanted = np.arange(len(tokens), dtype=np.int32)
        return self.runner.forward(Batch("decode", segments, tokens, coordinates, wanted))

    def commit(self, trees: Sequence[Verification], paths: Sequence[Sequence[int]]) -> None:
        """Keep one path of each tree, from its anchor down."""
        drafted = {}
        for (slot, tree, _), path in zip(trees, paths, strict=True):
            slot.length += len(path)
            if tree.size > 1:
                drafted[slot.number] = path
        if drafted:
            self.runner.commit(drafted)
