"""Tensors as a model file stores them. Describing one reads nothing."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from .arrays import Bytes, Floats, Ints
from .errors import ModelError


class Storage(Protocol):
    """The bytes behind some weights: a mapped file, or an array."""

    @property
    def mapped(self) -> bool:
        """Whether the system may drop these bytes from memory and read them again."""

    def view(self, offset: int, nbytes: int) -> Bytes:
        """A read-only view, which keeps the storage alive."""

    def evict(self, offset: int, nbytes: int) -> None:
        """Say that the range was copied elsewhere. It stays readable."""


@attrs.frozen(eq=False)
class ArrayStorage:
    array: Bytes
    mapped: bool = attrs.field(default=False, init=False)

    def view(self, offset: int, nbytes: int) -> Bytes:
        return self.array[offset : offset + nbytes]

    def evict(self, offset: int, nbytes: int) -> None:
        pass


@attrs.frozen
class Weight:
    """One tensor, in NumPy's order: a matrix is (outputs, inputs), experts add a first axis.

    Equal weights are the same bytes, so a device keeps one copy for all programs that use them.
    """

    name: str = attrs.field(eq=False)
    type: str  # ggml's name: "F32", "Q4_K", ...
    shape: tuple[int, ...]
    nbytes: int
    storage: Storage = attrs.field(repr=False)
    offset: int = 0
    # Bytes from one expert's matrix to the next, where others lie between them; otherwise 0.
    stride: int = attrs.field(default=0, kw_only=True)

    @classmethod
    def from_array(cls, name: str, values: np.ndarray) -> Weight:
        """Wrap float16 values as F16, and any others as F32."""
        half = values.dtype == np.float16
        data = np.ascontiguousarray(values, np.float16 if half else np.float32)
        storage = ArrayStorage(data.reshape(-1).view(np.uint8))
        return cls(name, "F16" if half else "F32", data.shape, data.nbytes, storage)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def extent(self) -> int:
        """Bytes of the storage from `offset` to the last of this weight's."""
        if not self.stride:
            return self.nbytes
        return self.stride * (self.shape[0] - 1) + self.nbytes // self.shape[0]

    def bytes(self) -> Bytes:
        """The stored bytes, as [rows, bytes per row]. With a `stride`, a copy of them."""
        stored = self.storage.view(self.offset, self.extent)
        if self.stride:
            shape = self.shape[0], self.nbytes // self.shape[0]
            stored = np.lib.stride_tricks.as_strided(stored, shape, (self.stride, 1))
        return stored.reshape(self.rows, -1)

    def floats(self) -> Floats:
        """Every value as float32. For small tensors and references, not for inference."""
        if self.type == "F32":
            return self.bytes().view(np.float32).reshape(self.shape)
        import gguf  # Late: most runs never need it, and it takes a while to import.

        values = gguf.dequantize(self.bytes(), gguf.GGMLQuantizationType[self.type])
        return np.asarray(values, np.float32).reshape(self.shape)

    def slice_rows(self, start: int, stop: int) -> Weight:
        """Rows `start` to `stop` as a matrix of their own, sharing the storage."""
        row_bytes = self.nbytes // self.rows
        return attrs.evolve(
            self,
            name=f"{self.name}[{start}:{stop}]",
            shape=(stop - start, self.columns),
            nbytes=(stop - start) * row_bytes,
            offset=self.offset + start * row_bytes,
        )

    def take_rows(self, rows: Sequence[int] | Ints) -> Weight:
        """A copy of these rows, as a matrix of the same type."""
        stored = self.bytes()[rows]
        shape = len(stored), self.columns
        return Weight(
            f"{self.name}[rows]", self.type, shape, stored.nbytes, ArrayStorage(stored.ravel())
        )

    def slice_expert_rows(self, start: int, stop: int) -> Weight:
        """Rows `start` to `stop` of every expert's matrix, sharing the storage."""
        experts, row_bytes = self.shape[0], self.nbytes // self.rows
        return attrs.evolve(
            self,
            name=f"{self.name}[:, {start}:{stop}]",
            shape=(experts, stop - start, self.columns),
            nbytes=experts * (stop - start) * row_bytes,
            offset=self.offset + start * row_bytes,
            stride=self.stride or self.nbytes // experts,
        )

    def evict(self) -> None:
        """Give the mapped pages back, once a backend holds its own copy."""
        self.storage.evict(self.offset, self.extent)


@attrs.frozen(eq=False)
class ModelFile:
    """The header of a GGUF file, or of all the parts of a split one."""

    path: Path
    # Arrays of numbers are NumPy arrays; arrays of strings are sequences.
    metadata: Mapping[str, Any] = attrs.field(repr=False)
    weights: Mapping[str, Weight] = attrs.field(repr=False)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self.path} {fault}. Download or convert it again.")

    def number(self, key: str, default: float | None = None) -> float:
        """The number under `<architecture>.<key>`."""
        name = f"{self.architecture}.{key}"
        value = self.metadata.get(name, default)
        if value is None:
            raise self.damaged(f"lacks the key {name}")
        if not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
            raise self.damaged(f"has {value!r:.40} where {name} needs a number")
        return value

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        """The whole number under `<architecture>.<key>`."""
        value = self.number(key, default)
        if value != int(value) or not minimum <= value < 2**31:
            raise self.damaged(f"has {self.architecture}.{key} = {value}, which is out of range")
        return int(value)

    def weight(self, name: str, *shape: int) -> Weight:
        """A tensor that must exist, with this shape if one is given."""
        weight = self.weights.get(name)
        if weight is None:
            raise self.damaged(f"lacks the tensor {name}")
        if shape and weight.shape != shape:
            raise self.damaged(f"has {name} with shape {weight.shape}, but its header says {shape}")
        return weight

    def optional(self, name: str, *shape: int) -> Weight | None:
        return self.weight(name, *shape) if name in self.weights else None
