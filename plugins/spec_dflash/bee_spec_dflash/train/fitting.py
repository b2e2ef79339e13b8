"""The training loop. Its schedule follows the clock, so a run ends well whatever the device."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bee_core import BeeError, progress
from bee_core.logs import get_logger

from .replay import Replayed
from .sheets import Sheet
from .student import Student
from .workspace import Workspace

WARM_UP = 0.03  # Shares of the run.
COOL_DOWN = 0.5
SAVE_SECONDS = 30

log = get_logger("dflash")


class Fitting:
    def __init__(self, student: Student, width: int, earlier: dict[str, Any] | None) -> None:
        self._student = student
        self._rate = min(4e-3, 6e-4 * (4096 / width) ** 0.5)
        matrices = [each for each in student.parameters.values() if each.ndim == 2]
        norms = [each for each in student.parameters.values() if each.ndim == 1]
        # Muon takes a small model further than AdamW in a short run, but suits matrices alone.
        self._optimisers = [
            torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(norms, betas=(0.9, 0.95), weight_decay=0.0, fused=True),
        ]
        self._gradients = Replayed(self._find_gradients, student.tap_sizes.device)
        self.steps, self.seconds = 0, 0.0
        if earlier:
            self._restore(earlier)

    def run(
        self,
        sheets: Iterator[Sheet],
        workspace: Workspace,
        rng: np.random.Generator,
        *,
        seconds: float,
        steps: int,
    ) -> None:
        """Train until `seconds` or, unless it is -1, `steps` is reached."""

        def done() -> float:
            by_steps = self.steps / steps if steps > 0 else float(steps == 0)
            return min(1.0, max(self.seconds / seconds, by_steps))

        first, saved = self.steps, self.seconds
        with progress.bar("Training", 100) as advance:
            advance(100 * done())
            while (before := done()) < 1:
                began = time.monotonic()
                rate = self._rate * min(0.05 + before / WARM_UP, 1, (1 - before) / COOL_DOWN)
                loss = self._step(next(sheets), rate, rng)
                if self.steps > first:  # The first step compiles, and would use up the warm-up.
                    self.seconds += time.monotonic() - began
                self.steps += 1
                advance(100 * (done() - before))
                if self.seconds - saved >= SAVE_SECONDS:
                    log.info("training", done=f"{done():.0%}", step=self.steps, loss=f"{loss:.3f}")
                    saved = self.seconds
                    self.save(workspace)
        self.save(workspace)

    def _step(self, sheet: Sheet, rate: float, rng: np.random.Generator) -> torch.Tensor:
        loss = self._gradients(*sheet.exercise(self._student.drafter.block, rng))
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
        return loss

    def _find_gradients(self, *exercise: torch.Tensor) -> torch.Tensor:
        for optimiser in self._optimisers:
            optimiser.zero_grad()
        loss = self._student.loss(*exercise)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._student.parameters.values(), 1.0)
        return loss.detach()

    def save(self, workspace: Workspace) -> None:
        student, ids = self._student, self._student.drafter.token_ids
        if not all(tensor.isfinite().all() for tensor in student.parameters.values()):
            raise BeeError("Training gave numbers that are not finite. Check the target's file.")
        state = {
            "parameters": {name: tensor.detach() for name, tensor in student.parameters.items()},
            "tap_sizes": student.tap_sizes,
            "token_ids": None if ids is None else torch.tensor(ids, dtype=torch.long),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "steps": self.steps,
            "seconds": self.seconds,
        }
        workspace.save("drafter", state)

    def _restore(self, state: dict[str, Any]) -> None:
        student = self._student
        for name, tensor in student.parameters.items():
            tensor.data.copy_(state["parameters"][name])
        student.tap_sizes.copy_(state["tap_sizes"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self.steps, self.seconds = state["steps"], state["seconds"]
