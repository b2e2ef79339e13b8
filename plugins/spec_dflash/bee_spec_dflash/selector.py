"""DFlash2's selector: it scores a row's best tokens again, given the token chosen before them.

    score(b after a) = logit(b) + the sum over r of predecessor[a, r] * hidden[r] * successor[b, r]

Only the candidates and each row's `hidden` leave the device.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from bee_core.contracts.arrays import Ints
from bee_core.contracts.batch import Rows, Top
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.drafting import Chain


@attrs.frozen(eq=False)
class Selector:
    tables: tuple[Weight, Weight]  # Each token as a predecessor, and as a successor.
    candidates: int

    @classmethod
    def read(cls, file: ModelFile, vocabulary_size: int) -> Selector | None:
        if "selector_hidden.weight" not in file.weights:
            return None
        shape = vocabulary_size, file.count("selector_rank")
        before, after = (
            file.weight(f"selector_{side}.weight", *shape) for side in ("predecessor", "successor")
        )
        return cls((before, after), min(file.count("selector_top_k"), vocabulary_size))

    @property
    def rank(self) -> int:
        return self.tables[0].columns

    def extend(
        self,
        chains: Sequence[Chain],
        logits: Rows,
        hidden: Rows,
        counts: Sequence[int],
        token_ids: Ints | None,
    ) -> None:
        """Give each chain its `count` rows, one choice after another."""
        columns, values, _ = logits.top(self.candidates)
        ids = columns if token_ids is None else token_ids[columns]
        anchors = [chain.request.tokens[-1] for chain in chains]
        tokens = np.append(ids, anchors)
        predecessors = dict(
            zip(tokens.tolist(), self.tables[0].take_rows(tokens).floats(), strict=True)
        )
        successors = self.tables[1].take_rows(ids.ravel()).floats().reshape(*ids.shape, -1)
        successors = successors * hidden.numpy()[:, None]
        first = 0
        for chain, anchor, count in zip(chains, anchors, counts, strict=True):
            for row in range(first, first + count):
                previous = chain.tokens[-1] if chain.tokens else anchor
                scores = values[row] + (successors[row] * predecessors[previous]).sum(axis=1)
                best = np.argsort(-scores, kind="stable")[None, : chain.candidates]
                total = np.logaddexp.reduce(scores, keepdims=True)
                chain.extend(Top(ids[row][best], scores[best], total))
                if chain.finished:
                    break
            first += count
