"""What a caller gets back."""

from __future__ import annotations

import contextlib
import json
import struct
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from ..contracts.replies import Delta, ToolCall

StopType = Literal["eos", "word", "limit", "cancelled"]
_PAIR = struct.Struct("=id")  # A token and its log-probability.


def _packed(pairs: Iterable[tuple[int, float]] | bytes) -> bytes:
    """As objects they take ten times the memory, and a reply may have a hundred for each token."""
    return pairs if isinstance(pairs, bytes) else b"".join(_PAIR.pack(*pair) for pair in pairs)


@attrs.frozen
class Piece:
    """One generated token. `text` holds whole characters only, so it may lag or be empty."""

    token: int
    text: str
    source: str = ""  # The strategy that drafted it, if one did.
    # With `top_logprobs`: the model's own log-probabilities, before any sampling setting.
    logprob: float | None = None
    _top_logprobs: bytes = attrs.field(default=b"", converter=_packed, repr=False)
    # The same news, sorted into reasoning, text and calls.
    deltas: tuple[Delta, ...] = attrs.field(default=(), kw_only=True, eq=False)

    @property
    def top_logprobs(self) -> tuple[tuple[int, float], ...]:
        return tuple(_PAIR.iter_unpack(self._top_logprobs))


@attrs.frozen
class Result:
    text: str  # All that the model wrote; in a chat under a schema or a grammar, the answer alone.
    tokens: list[int]  # An end token, if one came, is the last.
    timings: Mapping[str, float]  # llama-server's fields, and `verify_steps`.
    stop_type: StopType
    stopping_word: str = ""
    # For "limit": "token_limit", "context_full", or the reason that a guard gave.
    stop_detail: str = ""
    reports: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)  # By guard.
    content: str = attrs.field(default="", kw_only=True)  # The answer, without thoughts or calls.
    reasoning: str = attrs.field(default="", kw_only=True)
    tool_calls: list[ToolCall] = attrs.field(factory=list, kw_only=True)
    # What was asked for and could not be done in full, such as a schema's `uniqueItems`.
    warnings: list[str] = attrs.field(factory=list, kw_only=True)


def whole_calls(deltas: Iterable[Delta]) -> list[ToolCall]:
    """A call that was cut off is left out: it must not pass for a whole one."""
    written: list[tuple[str, list[str]]] = []
    for delta in deltas:
        if delta.kind == "call":
            if delta.opens:
                written.append((delta.name, []))
            written[-1][1].append(delta.text)
    calls = []
    for name, parts in written:
        with contextlib.suppress(ValueError, RecursionError):
            calls.append(ToolCall(name, json.loads("".join(parts))))
    return calls


@attrs.define
class Counters:
    """How a request is getting on. Other threads may read it at any time."""

    prompt_tokens: int
    cached: int = 0
    evaluated: int = 0
    prompt_seconds: float = 0.0
    predicted: int = 0
    predicted_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    steps: int = 0
    draft_depth: int = 0  # Of the latest step.

    def timings(self) -> dict[str, float]:
        timings: dict[str, float] = {"cache_n": self.cached}
        # The first token comes out of the prompt's pass, so the rate of decoding leaves it out.
        for name, count, timed, seconds in (
            ("prompt", self.evaluated, self.evaluated, self.prompt_seconds),
            ("predicted", self.predicted, self.predicted - 1, self.predicted_seconds),
        ):
            timings[f"{name}_n"] = count
            timings[f"{name}_ms"] = seconds * 1000
            timings[f"{name}_per_token_ms"] = seconds * 1000 / timed if timed > 0 else 0.0
            timings[f"{name}_per_second"] = timed / seconds if timed > 0 and seconds else 0.0
        if self.drafted:
            timings |= {"draft_n": self.drafted, "draft_n_accepted": self.accepted}
        return timings | {"verify_steps": self.steps}


@attrs.frozen
class Usage:
    """The engine at one moment."""

    running: int
    waiting: int
    context_tokens: int  # Committed by the running sequences.
    cache_bytes: int  # Pages in use, and the windows of the slots in use.
    cache_capacity_bytes: int
    checkpoints: int
