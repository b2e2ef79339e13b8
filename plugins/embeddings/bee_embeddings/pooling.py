"""From a text's hidden states to its vector, or its score."""

from __future__ import annotations

import attrs
import numpy as np

from bee_core import ModelError
from bee_core.contracts.arrays import Floats
from bee_core.contracts.ops import Linear
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import ModelFile

POOLINGS = ("none", "mean", "cls", "last", "rank")  # In the order of GGUF's numbers for them.


def chosen_pooling(file: ModelFile, settings: Settings) -> str:
    """Empty if neither the settings nor the file name one."""
    number = file.count("pooling_type", 0, minimum=0)
    if number >= len(POOLINGS):
        raise file.damaged(f"has the unknown pooling type {number}")
    if stated := "rank" if settings["reranking"] else settings["pooling"]:
        return str(stated)
    if number:
        return POOLINGS[number]
    return "rank" if "cls.output.weight" in file.weights else ""


def pool(states: Floats, pooling: str) -> Floats:
    """One row, or under `none` all of them."""
    if pooling == "mean":
        return np.asarray(states.mean(0, keepdims=True))
    return {"none": states, "cls": states[:1], "last": states[-1:]}[pooling]


@attrs.frozen(eq=False)
class Classifier:
    """A reranker's head. It is small, and runs on the host."""

    hidden: Linear | None  # BERT's pooler, which tanh follows.
    output: Linear | None
    softmax: bool

    @classmethod
    def read(cls, file: ModelFile, width: int, *, softmax: bool) -> Classifier:
        def linear(name: str) -> Linear | None:
            if (weight := file.optional(f"{name}.weight")) is None:
                return None
            if weight.columns != width or (name == "cls" and weight.rows not in (1, width)):
                raise file.damaged(f"has {weight.name} with shape {weight.shape}")
            return Linear(weight, file.optional(f"{name}.bias", weight.rows))

        head = cls(linear("cls"), linear("cls.output"), softmax)
        if not (head.hidden or head.output):
            raise ModelError(
                f"{file.path} has no classifier, so it cannot rerank. "
                "Use a reranker, or leave out --reranking."
            )
        return head

    def score(self, rows: Floats) -> Floats:
        if self.hidden:
            rows = np.tanh(_apply(self.hidden, rows))
        if self.output:
            rows = _apply(self.output, rows)
        if self.softmax:
            rows = np.exp(rows - rows.max(1, keepdims=True))
            rows /= rows.sum(1, keepdims=True)
        return rows[:, 0].copy()


def _apply(linear: Linear, rows: Floats) -> Floats:
    # einsum, since BLAS would wake a pool of threads beside the backend's.
    matrix = linear.weight.floats().reshape(-1, linear.weight.columns)
    product: Floats = np.einsum("ri,oi->ro", rows, matrix)
    return product + linear.bias.floats() if linear.bias else product
