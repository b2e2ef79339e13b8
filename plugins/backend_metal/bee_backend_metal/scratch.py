"""A program's working memory. Planning makes the largest requests; after that nothing grows."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from .gpu import Buffer


class Scratch:
    def __init__(self) -> None:
        self._named: dict[Hashable, Buffer] = {}
        self.constants: dict[Buffer, np.ndarray] = {}

    @property
    def buffers(self) -> list[Buffer]:
        return list(self._named.values())

    def words(self, name: Hashable, count: int) -> Buffer:
        """The buffer of that name, with room for so many 32-bit numbers."""
        buffer = self._named.get(name) or self._named.setdefault(name, Buffer())
        if 4 * count > buffer.nbytes:
            assert not buffer.handle, f"{name} needs {4 * count} bytes, which is more than planned"
            buffer.nbytes = 4 * count
        return buffer

    def constant(self, name: Hashable, values: np.ndarray) -> Buffer:
        buffer = self.words(name, values.size)
        if buffer not in self.constants:
            self.constants[buffer] = values.astype("f4" if values.dtype.kind == "f" else "i4")
        return buffer
