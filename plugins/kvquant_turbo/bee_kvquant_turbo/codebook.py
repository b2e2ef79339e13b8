"""Codebooks: how a block of rotated values becomes symbols and a scale, and back."""

from __future__ import annotations

import functools
import json
from importlib.resources import files

import attrs
import numpy as np
from numpy.typing import NDArray

from bee_core.contracts.arrays import Bytes, Floats

from . import trellis

# A scalar encoder tries each of these on a block, and keeps the one that points most its way.
GAINS = (0.82, 0.88, 0.94, 1.0, 1.06, 1.12, 1.18)
NO_STARTS = np.empty(0, np.uint8)


@attrs.frozen(eq=False)
class Codebook:
    """Ascending levels, symmetric about zero. Trained ones are whole numbers within +-63."""

    bits: int
    levels: Floats
    deviation: float  # The RMS to which a block is brought before levels are chosen.

    @property
    def has_trellis(self) -> bool:
        return len(self.levels) > 1 << self.bits

    def choose(self, blocks: Floats) -> tuple[Bytes, Bytes]:
        """The symbols of blocks [count, size], and the start of each trellis run, if any."""
        rms = np.sqrt(np.square(blocks).mean(axis=1, keepdims=True))
        targets = blocks * (self.deviation / np.maximum(rms, 1e-20))
        if self.has_trellis:
            symbols, starts = trellis.search(targets.reshape(-1, trellis.RUN), self.levels)
            return symbols.reshape(blocks.shape), starts
        midpoints = (self.levels[1:] + self.levels[:-1]) / 2
        tries = np.stack([np.searchsorted(midpoints, targets * gain) for gain in GAINS])
        chosen = self.levels[tries]
        agreement = (chosen * targets).sum(axis=2) / np.linalg.norm(chosen, axis=2)
        return tries[agreement.argmax(axis=0), np.arange(len(blocks))].astype(np.uint8), NO_STARTS

    def indices(self, symbols: Bytes, starts: Bytes) -> NDArray[np.intp]:
        """Each symbol's place in `levels`."""
        if not self.has_trellis:
            return symbols.astype(np.intp)
        runs = symbols.reshape(-1, trellis.RUN)
        return trellis.level_indices(runs, starts).reshape(symbols.shape)


def block_scales(blocks: Floats, chosen: Floats) -> Floats:
    """The factors that give each block of chosen levels its original length.

    The least-squares factor has less squared error, but it shrinks every score, and so diverges
    more. The unbiased one measures no better than this, and has more squared error.
    """
    return np.asarray(np.linalg.norm(blocks, axis=1) / np.linalg.norm(chosen, axis=1), np.float32)


@functools.cache
def trained(name: str) -> Codebook:
    """A cache type's codebook, as written by scripts/train_codebooks.py."""
    entry = json.loads((files(__package__) / "codebooks.json").read_text())[name]
    return Codebook(entry["bits"], np.array(entry["levels"], np.float32), entry["deviation"])
