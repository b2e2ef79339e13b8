"""Telling a loop from honest repetition."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bee_core.contracts.arrays import Ints
from bee_core.contracts.model import Vocabulary

from .rules import Rules

WINDOWS_REMEMBERED = 4  # So that a cycle longer than the window is still seen to come round.
PHRASE = 16  # Tokens.
ENTROPY_TOKENS, ENTROPY_KINDS, ENTROPY_TOP, ENTROPY_SHARE = 1024, 32, 8, 0.95
TABLE_ROWS, TABLE_NEW = 3, 0.75
SENTENCE_WORDS = 4  # Shorter lines may be the verdicts of an honest search: "17. no".

_ROW_ENDS = bytes.maketrans(b"}]", b"\n\n")  # Records in JSON are rows too.
_ORDINAL = re.compile(rb"^[ #*-]*(?:[A-Za-z]+ #?)?\d+[.):]\** ", re.MULTILINE)  # "7.", "Try 7:"
_PHRASE_WEIGHTS = np.random.default_rng(0).integers(2**63, size=PHRASE)  # For a hash.


class Trail:
    """The recent tokens of a thought, or of an answer."""

    def __init__(self, rules: Rules, vocabulary: Vocabulary, *, thought: bool) -> None:
        self._rules = rules
        self._vocabulary = vocabulary
        self._thought = thought
        self._tokens: list[int] = []
        self._pieces: list[bytes] = []
        self._count = 0
        self._earliest = rules.min_tokens if thought else rules.min_coverage

    def add(self, token: int) -> str:
        """Note a token. If a check is due and finds a loop, name its kind."""
        rules, known = self._rules, token < len(self._vocabulary)
        self._tokens.append(token)
        self._pieces.append(self._vocabulary.piece(token) if known else b"")
        self._count += 1
        if self._count % rules.check_interval or self._count < self._earliest:
            return ""
        for remembered in (self._tokens, self._pieces):
            del remembered[: -WINDOWS_REMEMBERED * rules.window]
        if self._thought and _numbered_cycle(b"".join(self._pieces[-rules.window :])):
            return "numbered_lines"
        reason = self._repetition()
        if reason and self._is_table():
            self._earliest = self._count + rules.window // 4  # Too soon for much to change.
            return ""
        return reason

    def _repetition(self) -> str:
        rules = self._rules
        tail = np.array(self._tokens[-rules.window :], np.int32)
        if _periodic(tail, min(rules.max_period, len(tail) // 3, len(tail) - rules.min_coverage)):
            return "periodic_tail"
        if self._thought:
            worn = _worn(np.array(self._tokens, np.int32))[-len(tail) :]
            if worn.sum() >= max(rules.min_coverage, len(tail) / 2):
                return "ngram_dominance"
        return "low_entropy" if _few_kinds(tail) else ""

    def _is_table(self) -> bool:
        """Rows of a table or a list look alike, but unlike a loop's, each says something new."""
        window = self._rules.window
        earlier, recent = _rows(self._pieces[:-window]), _rows(self._pieces[-window:])
        size, new = sum(map(len, recent)), set(recent).difference(earlier)
        # A row that is a large part of the window could hold a loop of its own.
        return sum(len(row) for row in new if len(row) * TABLE_ROWS <= size) > TABLE_NEW * size


def _rows(pieces: list[bytes]) -> list[bytes]:
    return b"".join(pieces).translate(_ROW_ENDS).split(b"\n")


def _periodic(tail: Ints, longest: int) -> bool:
    """Whether the whole tail, shifted by some period, all but equals itself."""
    if longest < 1:
        return False
    # Few periods survive a look at the last tokens alone, which makes a check cheap.
    most_misses = int(0.02 * len(tail))
    probe = min(2 * most_misses + 8, len(tail) - longest)
    shifted = sliding_window_view(tail[-probe - longest : -1], probe)[::-1]
    for period in 1 + np.flatnonzero((shifted != tail[-probe:]).sum(axis=1) <= most_misses):
        needed = 0.995 if period <= 8 else 0.99 if period <= 64 else 0.98
        if (tail[period:] == tail[:-period]).mean() >= needed:
            return True
    return False


def _numbered_cycle(text: bytes) -> bool:
    """Whether the same sentences come round and round, with only their numbers changing."""
    bare, ordinals = _ORDINAL.subn(b"", text)
    lines = [line for line in bare.split(b"\n")[1:-1] if line]  # The outer two are cut short.
    if ordinals < TABLE_ROWS or len(bare.split()) < SENTENCE_WORDS * ordinals:
        return False
    ids = {line: number for number, line in enumerate(lines)}
    return _periodic(np.array([ids[line] for line in lines], np.int32), len(lines) // 3)


def _worn(tokens: Ints) -> np.ndarray:
    """Which tokens lie in a phrase that came twice before. Saying a thing again is no loop."""
    if len(tokens) < PHRASE:
        return np.zeros(len(tokens), bool)
    phrases = sliding_window_view(tokens, PHRASE) @ _PHRASE_WEIGHTS
    order = np.argsort(phrases, kind="stable")
    third = np.zeros(len(phrases))
    third[order[2:]] = phrases[order[2:]] == phrases[order[:-2]]
    return np.convolve(third, np.ones(PHRASE)) > 0


def _few_kinds(tail: Ints) -> bool:
    counts = Counter(tail[-ENTROPY_TOKENS:].tolist())
    commonest = sum(count for _, count in counts.most_common(ENTROPY_TOP))
    enough = len(tail) >= ENTROPY_TOKENS
    return enough and len(counts) <= ENTROPY_KINDS and commonest >= ENTROPY_SHARE * ENTROPY_TOKENS
