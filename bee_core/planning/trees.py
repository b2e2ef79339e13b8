"""Draft trees in the form that kernels read: each row's ancestors as one run of a list."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from ..contracts.batch import Segment
from ..contracts.program import Limits

CHAIN = -1  # In place of a path: a row's ancestors are the rows before it.


class Tree(NamedTuple):
    """A draft segment as paths from its root to each leaf."""

    depths: list[int]
    paths: list[list[int]]
    path_of_row: list[int]  # The first path through each row.
    first_outputs: list[int]  # The depth from which each path is the first.

    @classmethod
    def of(cls, parents: Sequence[int]) -> Tree:
        tree = cls([0] * len(parents), [], [-1] * len(parents), [])
        for row in range(1, len(parents)):
            tree.depths[row] = tree.depths[parents[row]] + 1
        for leaf in sorted(set(range(len(parents))) - set(parents)):
            path = [leaf]
            while path[-1]:
                path.append(parents[path[-1]])
            new = [row for row in path if tree.path_of_row[row] < 0]
            for row in new:
                tree.path_of_row[row] = len(tree.paths)
            tree.paths.append(path[::-1])
            tree.first_outputs.append(len(path) - len(new))
        return tree

    @classmethod
    def of_segment(cls, segment: Segment) -> Tree | None:
        """None for a chain, whose rows need no list."""
        if segment.parents is None:
            return None
        parents = segment.parents.tolist()
        return None if parents == list(range(-1, len(parents) - 1)) else cls.of(parents)


class Walk(NamedTuple):
    """One path through a segment, which a recurrent layer follows from its committed state."""

    slot: int
    start: int
    first_row: int  # Of the segment, in its batch.
    path: int  # Where its rows begin in the table's `lists`, or CHAIN.
    length: int
    first_output: int  # The depth from which it is the first walk through its rows.
    commits: bool


@attrs.frozen(eq=False)
class PathTable:
    """Every row's place in its tree, for a whole batch."""

    first_rows: list[int] = attrs.Factory(list)  # By segment, like `trees`.
    trees: list[Tree | None] = attrs.Factory(list)
    depths: list[int] = attrs.Factory(list)  # By row, like `paths`.
    paths: list[int] = attrs.Factory(list)  # Where the row's ancestors begin in `lists`, or CHAIN.
    lists: list[int] = attrs.Factory(list)
    walks: list[Walk] = attrs.Factory(list)

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> PathTable:
        table = cls()
        for segment in segments:
            table._add(segment)
        return table

    @classmethod
    def accepted(cls, kept: Sequence[Kept]) -> PathTable:
        """Only walks, which commit the accepted paths and give no output."""
        table = cls()
        for segment, first_row, path in kept:
            table._add_walk(segment, first_row, path, len(path), commits=True)
        return table

    @staticmethod
    def most_entries(limits: Limits) -> int:
        """Of `lists`. Paths are longest in all when half a tree is a stem and the rest leaves."""
        return limits.slots * ((limits.draft_rows + 1) ** 2 // 4 + 1)

    def _add(self, segment: Segment) -> None:
        first_row, tree = len(self.depths), Tree.of_segment(segment)
        self.first_rows.append(first_row)
        self.trees.append(tree)
        if tree is None:
            self.depths.extend(range(segment.count))
            self.paths.extend([CHAIN] * segment.count)
            where = segment.slot, segment.start, first_row
            self.walks.append(Walk(*where, CHAIN, segment.count, 0, segment.parents is None))
            return
        places = [
            self._add_walk(segment, first_row, path, first_output, commits=False)
            for path, first_output in zip(tree.paths, tree.first_outputs, strict=True)
        ]
        self.depths.extend(tree.depths)
        self.paths.extend(places[path] for path in tree.path_of_row)

    def _add_walk(
        self, segment: Segment, first_row: int, path: list[int], first_output: int, commits: bool
    ) -> int:
        place, where = len(self.lists), (segment.slot, segment.start, first_row)
        self.walks.append(Walk(*where, place, len(path), first_output, commits))
        self.lists.extend(path)
        return place


class Kept(NamedTuple):
    """The accepted path of one segment of the last batch."""

    segment: Segment
    first_row: int  # Of the segment, in its batch.
    path: list[int]


def kept_paths(segments: Sequence[Segment], paths: Mapping[int, Sequence[int]]) -> list[Kept]:
    """Match the argument of `Runner.commit` to the segments that it speaks of."""
    kept, first_row = [], 0
    for segment in segments:
        if path := list(paths.get(segment.slot, ())):
            kept.append(Kept(segment, first_row, path))
        first_row += segment.count
    return kept
