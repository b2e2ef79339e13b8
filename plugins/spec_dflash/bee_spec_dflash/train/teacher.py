"""The target's reading of a sheet: what the drafter sees of it, and what it should predict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, arange, cat

from bee_core.contracts import ops
from bee_core.contracts.model import Model

from .masks import Mask
from .network import Network, head_of


class Lesson(NamedTuple):
    tokens: Tensor  # [lines, length]
    positions: Tensor
    taps: Tensor  # [lines, length, taps x width]
    final: Tensor  # What enters the target's head.


class Separately:
    """Each token sees its own conversation, up to itself."""

    def __init__(self, starts: Tensor) -> None:
        def sees(line: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            return (starts[line, row] <= key) & (key <= row)

        lines, length = starts.shape
        self._mask = Mask(sees, lines, length, length, starts.device)

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        pass

    def attend(self, op: ops.Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._mask.attend(q, k, v, op.scale)


def read(
    target: Model, network: Network, taps: Sequence[int], tokens: Tensor, starts: Tensor
) -> Lesson:
    positions = arange(tokens.shape[1], device=tokens.device) - starts
    wanted = [*(target.layer_outputs[tap] for tap in taps), head_of(target.graph)[0]]
    *tapped, final = network.run(target.graph, tokens, positions, Separately(starts), wanted)
    return Lesson(tokens, positions, cat(tapped, -1), final)
