"""Draft trees in the form that kernels read: each row's ancestors as one run of a list."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..contracts.batch import Segment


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
        parents = [] if segment.parents is None else segment.parents.tolist()
        return None if parents == list(range(-1, len(parents) - 1)) else cls.of(parents)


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
