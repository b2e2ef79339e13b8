"""What to do about a loop, once it is found."""

from __future__ import annotations

from typing import Any

from bee_core import RequestError
from bee_core.contracts.steering import GuardContext, Intervention

from .loops import Trail
from .rules import Rules

STOP_DETAIL = "loop_guard"


class LoopGuard:
    def __init__(self, context: GuardContext) -> None:
        self._rules = Rules.read(context.settings)
        if fault := self._rules.fault():
            raise RequestError(fault)
        self._vocabulary = context.vocabulary
        self._thinking = context.thinking
        self._was_thinking = context.thinking.inside
        self._may_close = context.settings["reasoning_loop_guard"] == "force-close"
        self._interventions = self._rules.interventions
        self._room = context.max_tokens
        self._thought = Trail(self._rules, self._vocabulary, thought=True)
        self._answer = Trail(self._rules, self._vocabulary, thought=False)
        self._loop = ""  # The kind that was found and is not yet dealt with.
        self._report: dict[str, Any] = {"triggered": False}

    def review(self, token: int) -> Intervention | None:
        unanswered = self._thinking.inside and token in self._vocabulary.end_tokens
        if not self._loop and not unanswered:
            return None
        closing = self._thinking.closing()
        can_close = self._thinking.inside and self._may_close and self._interventions > 0
        reason, self._loop = self._loop, ""
        if can_close and len(closing) < self._room:
            self._interventions -= 1
            what = "went in circles" if reason else "ended without an answer"
            self._note("force-close", reason or "end_in_reasoning", f"The thinking {what}")
            return Intervention(force=closing)
        if not reason:
            return None
        self._note("stop", reason, "The reply kept repeating itself")
        return Intervention(stop=STOP_DETAIL)

    def advance(self, token: int, forced: bool) -> None:
        self._room -= 1
        was_thinking, self._was_thinking = self._was_thinking, self._thinking.inside
        if was_thinking != self._thinking.inside:
            self._thought = Trail(self._rules, self._vocabulary, thought=True)
            self._loop = ""
        elif not forced and token not in self._vocabulary.end_tokens:
            self._loop = (self._thought if was_thinking else self._answer).add(token)

    def report(self) -> dict[str, Any]:
        return self._report

    def _note(self, action: str, reason: str, cause: str) -> None:
        done = "stopped" if action == "stop" else "closed"
        notice = f"{cause}, so it was {done}. --reasoning-loop-guard off would leave it alone."
        self._report = {"triggered": True, "action": action, "reason": reason, "notice": notice}
