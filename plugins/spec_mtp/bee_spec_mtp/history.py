"""Keeps the drafter's cache in step with the tokens that the target commits."""

from __future__ import annotations

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.backend import Runner, Snapshot
from bee_core.contracts.batch import Batch, Rows, Segment, text_coordinates
from bee_core.contracts.program import Limits
from bee_core.contracts.strategy import Committed
from bee_core.host_rows import HostRows

WAITING_ROWS = 16


@attrs.frozen(eq=False)
class History:
    """One sequence. Rows are numbered as they are stored: RoPE is relative, so gaps do no harm.

    A row needs the token that follows it, so at least the latest committed token waits here. A few
    more may, and then plain steps share one reading of the drafter's weights.
    """

    stored: int = 0
    tokens: Ints = attrs.Factory(lambda: np.zeros(0, np.int32))  # Those that wait.
    taps: Floats = attrs.Factory(lambda: np.zeros((0, 0), np.float32))
    cache: Snapshot | None = None  # In a checkpoint.

    @property
    def nbytes(self) -> int:
        return self.taps.nbytes + (self.cache.nbytes if self.cache else 0)

    def after(self, rows: int) -> History:
        """Once so many of the waiting rows are stored."""
        return History(self.stored + rows, self.tokens[rows:], self.taps[rows:].copy())


class Histories:
    def __init__(self, runner: Runner, limits: Limits, reach: int) -> None:
        self._runner, self._limits, self._reach = runner, limits, reach
        self.by_slot = [History() for _ in range(limits.slots)]

    def extend(self, run: Committed, taps: Rows) -> None:
        unseen = len(run.tokens) + run.upcoming - self._reach - 1
        before = History() if run.start == 0 or unseen > 0 else self.by_slot[run.slot]
        self.by_slot[run.slot] = before
        if not (rows := range(len(run.tokens))[max(unseen, 0) :]):
            return
        new = taps.take(rows).numpy()
        tokens = np.append(before.tokens, np.maximum(run.tokens[rows], 0))  # Image rows read as 0.
        waiting = np.vstack([before.taps.reshape(-1, new.shape[1]), new])
        self.by_slot[run.slot] = History(before.stored, tokens, waiting)
        if len(tokens) > WAITING_ROWS:
            self.flush(run.slot)

    def flush(self, slot: int) -> None:
        """Store all but the latest."""
        history, most = self.by_slot[slot], self._limits.prefill_rows
        count = max(len(history.tokens) - 1, 0)
        for first in range(0, count, most):
            rows = np.arange(first, min(first + most, count))
            batch = Batch(
                "prefill" if len(rows) > self._limits.draft_rows else "decode",
                [Segment(slot, history.stored + first, len(rows))],
                history.tokens[rows + 1],
                text_coordinates(history.stored + rows),
                wanted=history.tokens[:0],
                graph="context",
                inputs={"taps": HostRows(history.taps[rows])},
            )
            self._runner.forward(batch)
        self.by_slot[slot] = history.after(count)

    def save(self, slot: int) -> History:
        history = self.by_slot[slot]
        cache = self._runner.save(slot, history.stored) if history.stored else None
        return attrs.evolve(history, cache=cache)

    def restore(self, slot: int, snapshot: Snapshot | None) -> None:
        saved = snapshot if isinstance(snapshot, History) else History()
        if saved.cache:
            self._runner.restore(slot, saved.cache)
        self.by_slot[slot] = attrs.evolve(saved, cache=None)
