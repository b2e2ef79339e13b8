"""Rows in host memory: what the CPU backend returns, and what any caller may pass as an input."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from ._sampling import log_totals, top_k
from .contracts.arrays import Floats
from .contracts.batch import Top

_MOST_INSERTED = 1024  # Beyond this many, sorting the row beats insertion into a short list.


@attrs.frozen(eq=False)
class HostRows:
    values: Floats

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Sequence[int]) -> HostRows:
        if len(rows) == 1:  # A view: a row of logits is large, and this is in the token loop.
            return HostRows(self.values[rows[0] : rows[0] + 1])
        return HostRows(self.values[np.asarray(rows, np.intp)])

    def numpy(self) -> Floats:
        return self.values

    def top(self, k: int, log_total: bool = False) -> Top:
        if k <= _MOST_INSERTED:
            ids, values = top_k(self.values, k)
        else:
            ids = np.argsort(-self.values, axis=1, kind="stable")[:, :k].astype(np.int32)
            values = np.take_along_axis(self.values, ids, axis=1)
        if not log_total:
            return Top(ids, values, None)
        return Top(ids, values, log_totals(np.ascontiguousarray(self.values), values[:, 0]))
