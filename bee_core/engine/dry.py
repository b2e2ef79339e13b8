"""DRY: a penalty on the token that would extend a repeat, the more the longer the repeat."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._sampling import Candidates, repeat_lengths
from ..contracts.arrays import Ints
from ..contracts.model import Vocabulary

_UNSEEN, _PLAIN, _BREAKER = range(3)


class Dry:
    def __init__(self, settings: Mapping[str, Any], vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary = vocabulary
        self._multiplier, self._base = settings["dry_multiplier"], settings["dry_base"]
        self._allowed, self._window = settings["dry_allowed_length"], settings["dry_penalty_last_n"]
        breakers = settings["dry_sequence_breakers"]
        breakers = breakers[breakers.index("none") + 1 :] if "none" in breakers else breakers
        self._breakers = [text.encode(errors="replace") for text in breakers if text]
        self._overlap = max(map(len, self._breakers), default=0)
        # Beyond this power the penalty would overflow a float32.
        highest_power = int(60 / math.log(self._base)) if self._base > 1 else 0
        self._longest = self._allowed + highest_power
        self._kinds = np.zeros(width, np.int8)  # Whether each token holds a breaker.
        self._scanned = self._last_break = 0
        self._tail = b""

    def apply(self, candidates: Candidates, history: Ints) -> None:
        self._scan(history)
        longest = min(len(history) - self._last_break, self._longest)
        if longest < self._allowed:
            return
        recent = history if self._window < 0 else history[-self._window :]
        tokens, lengths = repeat_lengths(recent, self._allowed)
        if not len(tokens):
            return
        for token in np.unique(tokens[self._kinds[tokens] == _UNSEEN]).tolist():
            piece = self._piece(token)
            self._kinds[token] = _BREAKER if any(b in piece for b in self._breakers) else _PLAIN
        plain = self._kinds[tokens] == _PLAIN
        powers = np.minimum(lengths[plain], longest) - self._allowed
        amounts = self._multiplier * self._base ** np.arange(powers.max(initial=0) + 1)
        candidates.subtract_largest(tokens[plain], powers, amounts.astype(np.float32))

    def _scan(self, history: Ints) -> None:
        """Find the last token that completes a breaker, which may span tokens."""
        # One that lies further back than the longest repeat changes nothing.
        start = max(self._scanned, len(history) - self._longest - self._overlap)
        if start > self._scanned:
            self._tail = b""
        self._scanned = len(history)
        if not self._breakers:
            return
        pieces = [self._piece(token) for token in history[start:].tolist()]
        text = b"".join([self._tail, *pieces])
        ends = (at + len(b) for b in self._breakers if (at := text.rfind(b)) >= 0)
        if (end := max(ends, default=0) - len(self._tail)) > 0:
            inside = np.searchsorted(np.cumsum([len(piece) for piece in pieces]), end)
            self._last_break = start + int(inside) + 1
        self._tail = text[-self._overlap :]

    def _piece(self, token: int) -> bytes:
        known = 0 <= token < len(self._vocabulary)
        return self._vocabulary.piece(token, special=True) if known else b""
