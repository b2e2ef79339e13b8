"""The keys under `prism.hadamard`, checked: which matrices are rotated, and by what."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bee_core import ModelError
from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.ops import HadamardTransform, Value
from bee_core.contracts.weights import ModelFile

PREFIX = "prism.hadamard"
_EMBEDDING = "token_embd.weight"
_KNOWN = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}


class Basis:
    def __init__(self, file: ModelFile) -> None:
        self._file = file
        for key, known in _KNOWN.items():
            if not isinstance(value := self._get(key), int | str) or value not in known:
                raise self.unsupported(f"{PREFIX}.{key} = {value!r:.60}")
        self._size = self._get("block_size")
        if not isinstance(self._size, int) or self._size < 1 or self._size.bit_count() != 1:
            raise file.damaged(f"has a {PREFIX}.block_size that is no power of two")
        self.matrices = self._names("weight_names")
        tables = self._names("inverse_weight_names")
        if others := tables - {_EMBEDDING}:
            raise self.unsupported(f"the rotated table {min(others)!r:.80}")
        self.rotated_embedding = bool(tables)
        self.grouped_values = self._get("gdn_v_grouped") is True
        # A head that is the rotated embedding needs its input rotated, like any listed matrix.
        tied = self.rotated_embedding and "output.weight" not in file.weights
        if not self.matrices or tied != (self._get("tied_output") is True):
            raise file.damaged(f"has {PREFIX} keys that do not fit its tensors")
        if tied:
            self.matrices.add(_EMBEDDING)
        self._signs = self._read_signs() if self._get("sign_mode") == "explicit" else None

    def forward(self, x: Value, order: Ints | None) -> HadamardTransform:
        return HadamardTransform(
            x=x,
            size=self._size,
            order=order,
            signs_before=self._signs_for(x),
            signs_after=np.ones(x.width, np.float32),
            out=Value(x.width),
        )

    def backward(self, x: Value, out: Value) -> HadamardTransform:
        ones = np.ones(x.width, np.float32)
        return HadamardTransform(
            x=x, size=self._size, signs_before=ones, signs_after=self._signs_for(x), out=out
        )

    def unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"{self._file.path} has {what}, which Bee does not run. "
            "Use a file of the model whose weights are not rotated."
        )

    def _get(self, key: str, default: Any = None) -> Any:
        return self._file.metadata.get(f"{PREFIX}.{key}", default)

    def _names(self, key: str) -> set[str]:
        names = self._get(key, ())
        if isinstance(names, str) or not isinstance(names, Sequence):
            raise self._file.damaged(f"has no list of names under {PREFIX}.{key}")
        return set(map(str, names))

    def _read_signs(self) -> dict[int, Floats]:
        widths, signs = (np.atleast_1d(self._get(f"sign_{key}")) for key in ("widths", "values"))
        whole = widths.dtype.kind in "iu" and widths.sum() == len(signs)
        if not whole or not np.isin(signs, (-1, 1)).all():
            raise self._file.damaged(f"has {PREFIX}.sign_values that do not fit their widths")
        ends = pairwise(accumulate(widths.tolist(), initial=0))
        return {stop - start: signs[start:stop].astype(np.float32) for start, stop in ends}

    def _signs_for(self, x: Value) -> Floats:
        if self._signs is None:
            return np.ones(x.width, np.float32)
        if x.width not in self._signs:
            raise self._file.damaged(f"has no {PREFIX} signs for a width of {x.width}")
        return self._signs[x.width]
