"""Keeps a drafter's cache in step with the tokens that the target commits."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats
from bee_core.contracts.backend import Runner, Snapshot
from bee_core.contracts.batch import Batch, Rows, Segment, text_coordinates
from bee_core.contracts.program import Limits
from bee_core.contracts.strategy import Committed
from bee_core.host_rows import HostRows


@attrs.frozen
class _Checkpoint:
    length: int
    cache: Snapshot

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes


class Context:
    """Rows are numbered as they are stored. RoPE is relative, so skipping old ones is harmless.

    While a sequence drafts, its taps go from the target to the drafter on the device. While it
    does not, a few wait on the host, so that plain steps share one reading of the weights.
    """

    def __init__(self, runner: Runner, limits: Limits, tokens: int) -> None:
        self._runner = runner
        self._limits = limits
        self._tokens = tokens
        self.lengths = [0] * limits.slots
        self._waiting: list[list[Floats]] = [[] for _ in range(limits.slots)]

    def extend(self, committed: Sequence[Committed], taps: Rows, idle: Collection[int]) -> None:
        """The rows of `idle` slots may wait."""
        batched: dict[int, range] = {}
        stop = 0
        for run in committed:
            start, stop = stop, stop + len(run.tokens)
            unseen = len(run.tokens) + run.upcoming - self._tokens
            if run.start == 0 or unseen > 0:
                self.clear(run.slot)
            rows = range(start, stop)[max(unseen, 0) :]
            if run.slot in idle and len(rows) == 1:
                self._waiting[run.slot].append(taps.take(rows).numpy().copy())
                if len(self._waiting[run.slot]) == self._limits.draft_rows:
                    self.flush([run.slot])
                continue
            self.flush([run.slot])
            while len(rows) > self._limits.draft_rows:
                chunk, rows = rows[: self._limits.prefill_rows], rows[self._limits.prefill_rows :]
                self._store({run.slot: len(chunk)}, taps.take(chunk))
            if rows:
                batched[run.slot] = rows
        if batched:
            wanted = [row for rows in batched.values() for row in rows]
            counts = {slot: len(rows) for slot, rows in batched.items()}
            self._store(counts, taps if len(wanted) == len(taps) else taps.take(wanted))

    def flush(self, slots: Iterable[int]) -> None:
        counts = {slot: len(self._waiting[slot]) for slot in slots if self._waiting[slot]}
        if counts:
            rows = np.concatenate([row for slot in counts for row in self._waiting[slot]])
            for slot in counts:
                self._waiting[slot].clear()
            self._store(counts, HostRows(rows))

    def clear(self, slot: int) -> None:
        self.lengths[slot] = 0
        self._waiting[slot].clear()

    def save(self, slot: int) -> Snapshot | None:
        self.flush([slot])
        length = self.lengths[slot]
        return _Checkpoint(length, self._runner.save(slot, length)) if length else None

    def restore(self, slot: int, snapshot: Snapshot | None) -> None:
        self.clear(slot)
        if isinstance(snapshot, _Checkpoint):
            self._runner.restore(slot, snapshot.cache)
            self.lengths[slot] = snapshot.length

    def _store(self, counts: Mapping[int, int], taps: Rows) -> None:
        segments = [Segment(slot, self.lengths[slot], count) for slot, count in counts.items()]
        positions = [each.start + row for each in segments for row in range(each.count)]
        unused = np.zeros(len(positions), np.int32)
        batch = Batch(
            "prefill" if segments[0].count > self._limits.draft_rows else "decode",
            segments,
            tokens=unused,
            coordinates=text_coordinates(positions),
            wanted=unused[:0],
            graph="context",
            inputs={"taps": taps},
        )
        self._runner.forward(batch)
        for slot, count in counts.items():
            self.lengths[slot] += count
