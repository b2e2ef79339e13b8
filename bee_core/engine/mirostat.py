"""Mirostat (Basu et al., 2021): a cut that follows feedback, to hold a text's surprise steady."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._sampling import Candidates, top_k

FITTED = 100  # Version 1 fits Zipf's law to so many of the likeliest tokens.


class Mirostat:
    def __init__(self, settings: Mapping[str, Any], width: int) -> None:
        self._version: int = settings["mirostat"]
        self._target: float = settings["mirostat_ent"]
        self._rate: float = settings["mirostat_lr"]
        self._width = width
        self._most_bits = 2 * self._target  # The paper's mu.

    def apply(self, candidates: Candidates, temperature: float) -> None:
        candidates.divide(temperature)
        if self._version == 2:
            candidates.keep_probable(2 ** -max(self._most_bits, -1))
        else:
            candidates.keep_best(self._count(candidates, temperature))

    def learn(self, candidates: Candidates, drawn: int) -> None:
        probability = candidates.probabilities()[candidates.tokens() == drawn].sum()
        self._most_bits -= self._rate * (-math.log2(probability) - self._target)

    def _count(self, candidates: Candidates, temperature: float) -> int:
        best = top_k(candidates.values()[None], FITTED)[1][0].astype(np.float64)
        best = best[np.isfinite(best)]
        steps = np.diff(np.log(np.arange(1, len(best) + 1)))
        with np.errstate(all="ignore"):  # A flat or a lone candidate gives no exponent.
            exponent = steps @ -np.diff(best) / temperature / (steps @ steps)
            scale = (exponent - 1) / (1 - self._width ** (1 - exponent))
            count = (scale * np.exp2(self._most_bits)) ** (1 / exponent)
        return int(np.clip(np.nan_to_num(count), 1, self._width))
