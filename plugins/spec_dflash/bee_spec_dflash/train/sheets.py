"""Conversations packed end to end into lines of one length, so that every step has one shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .conversations import Conversation

POOL = 512  # Conversations that are packed together.
MOST_ANCHORS = 128  # Blocks for each line in a step.
CUT_SHARE = 0.15  # Blocks that lack their first tokens, as they will in a long reply.

Line = list[Conversation]


def anchors_per_line(length: int) -> int:
    return min(MOST_ANCHORS, length // 4)


class Exercise(NamedTuple):
    """Some places on a sheet to draft from."""

    tokens: np.ndarray  # [lines, length]
    starts: np.ndarray
    anchors: np.ndarray  # [lines, anchors]
    firsts: np.ndarray  # Where each block's context begins.
    weights: np.ndarray  # [lines, anchors, block - 1]; 0 beyond the end of an answer.


class Sheet:
    """A batch of lines. The arrays are [lines, length], and describe each token's conversation."""

    def __init__(self, lines: Sequence[Line], count: int, length: int) -> None:
        self.tokens = np.zeros((count, length), np.int64)
        # Where it starts, where its answer does, and its last token. Padding stands alone.
        self.starts = np.tile(np.arange(length), (count, 1))
        self.answers, self.ends = self.starts.copy(), self.starts.copy()
        self.places: list[tuple[int, int, Conversation]] = []
        for number, line in enumerate(lines):
            start = 0
            for conversation in line:
                span = number, slice(start, stop := start + len(conversation.tokens))
                self.tokens[span], self.starts[span] = conversation.tokens, start
                self.answers[span], self.ends[span] = start + conversation.answer, stop - 1
                self.places.append((number, start, conversation))
                start = stop

    @property
    def can_anchor(self) -> np.ndarray:
        """The tokens of answers that another follows."""
        columns = np.arange(self.tokens.shape[1])
        possible: np.ndarray = (self.answers <= columns) & (columns < self.ends)
        return possible

    def exercise(self, block: int, rng: np.random.Generator) -> Exercise:
        """Anchors spread evenly over each line's answers."""
        possible, (lines, length) = self.can_anchor, self.tokens.shape
        count, choices = anchors_per_line(length), possible.sum(1, keepdims=True)
        spread = (np.arange(count) + rng.random((lines, count))) / count
        ranked = np.argsort(~possible, 1, kind="stable")
        anchors = np.take_along_axis(ranked, (spread * choices).astype(np.int64), 1)
        starts, answers, ends = (
            np.take_along_axis(each, anchors, 1) for each in (self.starts, self.answers, self.ends)
        )
        cuts = (rng.random(anchors.shape) < CUT_SHARE) * rng.integers(answers - starts)
        real = np.arange(block - 1) < (ends - anchors)[..., None]
        # A line with little to answer has as many anchors as any other.
        weights = real * (choices / choices.sum() / count)[..., None]
        return Exercise(
            self.tokens, self.starts, anchors, starts + cuts, weights.astype(np.float32)
        )


def sheets(conversations: Sequence[Conversation], count: int, length: int) -> Iterator[Sheet]:
    """Each conversation once."""
    lines = _pack(conversations, length)
    for first in range(0, len(lines), count):
        yield Sheet(lines[first : first + count], count, length)


def shuffled_sheets(
    conversations: Sequence[Conversation], count: int, length: int, rng: np.random.Generator
) -> Iterator[Sheet]:
    """Full sheets without end."""

    def endless_lines() -> Iterator[Line]:
        while True:
            order = rng.permutation(len(conversations))
            for first in range(0, len(order), POOL):
                lines = _pack([conversations[n] for n in order[first : first + POOL]], length)
                yield from (lines[n] for n in rng.permutation(len(lines)))

    lines = endless_lines()
    while True:
        yield Sheet(list(itertools.islice(lines, count)), count, length)


def _pack(conversations: Sequence[Conversation], length: int) -> list[Line]:
    """Longest first, each into the first line with room."""
    lines: list[Line] = [[] for _ in conversations]
    room = np.full(len(lines), length)
    for conversation in sorted(conversations, key=lambda each: -len(each.tokens)):
        number = np.argmax(room >= len(conversation.tokens))
        lines[number].append(conversation)
        room[number] -= len(conversation.tokens)
    return [line for line in lines if line]
