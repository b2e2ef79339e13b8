"""The training loop. Its schedule follows the clock, so a run ends well whatever the device."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bee_core import BeeError, progress
from bee_core.logs import get_logger

from .conversations import Conversation
from .student import Student
from .workspace import Workspace

WARM_UP = 0.03  # Shares of the run.
COOL_DOWN = 0.5
SAVE_SECONDS = 30
SORTED_BATCHES = 8  # Drawn together and split by length, so that little is padding.

log = get_logger("dflash")


class Fitting:
    def __init__(self, student: Student, width: int, earlier: dict[str, Any] | None) -> None:
        self._student = student
        self._rate = min(4e-3, 6e-4 * (4096 / width) ** 0.5)
        self._optimiser = torch.optim.AdamW(
            student.parameters.values(), betas=(0.9, 0.95), weight_decay=0.01, fused=True
        )
        self.steps, self.seconds = 0, 0.0
        if earlier:
            self._restore(earlier)

    def run(
        self,
        conversations: Sequence[Conversation],
        workspace: Workspace,
        *,
        batch_size: int,
        seconds: float,
        steps: int,
        seed: int,
    ) -> None:
        """Train until `seconds` or, unless it is -1, `steps` is reached."""

        def done() -> float:
            by_steps = self.steps / steps if steps > 0 else float(steps == 0)
            return min(1.0, max(self.seconds / seconds, by_steps))

        rng = np.random.default_rng([seed, self.steps])
        batches, saved = _batches(conversations, batch_size, rng), self.seconds
        with progress.bar("Training", 100) as advance:
            advance(100 * done())
            while (before := done()) < 1:
                began = time.monotonic()
                rate = self._rate * min(0.05 + before / WARM_UP, 1, (1 - before) / COOL_DOWN)
                loss = self._step(next(batches), rate, rng)
                self.steps, self.seconds = self.steps + 1, self.seconds + time.monotonic() - began
                advance(100 * (done() - before))
                if self.seconds - saved >= SAVE_SECONDS:
                    log.info("training", done=f"{done():.0%}", step=self.steps, loss=round(loss, 3))
                    saved = self.seconds
                    self.save(workspace)
        self.save(workspace)

    def _step(self, batch: Sequence[Conversation], rate: float, rng: np.random.Generator) -> float:
        loss = self._student.loss(batch, rng)
        loss.backward()
        size = torch.nn.utils.clip_grad_norm_(self._student.parameters.values(), 1.0)
        if not size.isfinite():
            raise BeeError("Training gave numbers that are not finite. Check the target's file.")
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()
        return float(loss.detach())

    def save(self, workspace: Workspace) -> None:
        student, ids = self._student, self._student.drafter.token_ids
        state = {
            "parameters": {name: tensor.detach() for name, tensor in student.parameters.items()},
            "tap_sizes": student.tap_sizes,
            "token_ids": None if ids is None else torch.tensor(ids, dtype=torch.long),
            "optimiser": self._optimiser.state_dict(),
            "steps": self.steps,
            "seconds": self.seconds,
        }
        workspace.save("drafter", state)

    def _restore(self, state: dict[str, Any]) -> None:
        student = self._student
        for name, tensor in student.parameters.items():
            tensor.data.copy_(state["parameters"][name])
        student.tap_sizes.copy_(state["tap_sizes"])
        self._optimiser.load_state_dict(state["optimiser"])
        self.steps, self.seconds = state["steps"], state["seconds"]


def _batches(
    conversations: Sequence[Conversation], size: int, rng: np.random.Generator
) -> Iterator[list[Conversation]]:
    while True:
        order = rng.permutation(len(conversations))
        for start in range(0, len(order), size * SORTED_BATCHES):
            pool = [conversations[index] for index in order[start : start + size * SORTED_BATCHES]]
            pool.sort(key=lambda conversation: len(conversation.tokens))
            for first in rng.permutation(range(0, len(pool), size)):
                yield pool[first : first + size]
