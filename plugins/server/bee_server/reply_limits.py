"""The guard that every request gets: it counts thinking, and keeps the request's own limits."""

from __future__ import annotations

import time

from bee_core.contracts.steering import GuardContext, GuardType, Intervention

from .task import Task

NAME = "reply_limits"


def guard_type(task: Task) -> GuardType:
    return GuardType(NAME, "", lambda context: ReplyLimits(task, context))


class ReplyLimits:
    def __init__(self, task: Task, context: GuardContext) -> None:
        self._task = task
        self._vocabulary = context.vocabulary
        self._thinking = context.thinking
        self._was_thinking = context.thinking.inside
        self._reasoning = self._visible = 0
        self._began = 0.0
        self._out_of_time = False

    def review(self, token: int) -> Intervention | None:
        if self._out_of_time:
            return Intervention(stop="time_limit")
        if self._thinking.inside and 0 <= self._task.reasoning_budget <= self._reasoning:
            return Intervention(force=self._thinking.closing(self._task.budget_message))
        return None

    def advance(self, token: int, forced: bool) -> None:
        if self._was_thinking or self._thinking.inside:
            self._reasoning += 1
        else:
            self._visible += 1
        self._was_thinking = self._thinking.inside
        if self._task.time_limit_ms > 0 and token < len(self._vocabulary):
            # As in llama-server, a reply that is out of time still finishes its line.
            self._began = self._began or time.monotonic()
            late = (time.monotonic() - self._began) * 1000 > self._task.time_limit_ms
            self._out_of_time = late and b"\n" in self._vocabulary.piece(token)

    def report(self) -> dict[str, int]:
        return {"reasoning_tokens": self._reasoning, "visible_tokens": self._visible}
