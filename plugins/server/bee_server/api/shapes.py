"""Fields of a reply that several dialects share."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable, Iterator

import attrs

from bee_core import Engine, Piece

from ..fields import Json, new_id
from ..reply import Choice, Reply, Step

BUILD = f"bee-{importlib.metadata.version('bee-core')}"
LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def envelope(reply: Reply, kind: str) -> Json:
    return {
        "id": new_id("chatcmpl-"),
        "object": kind,
        "created": reply.created,
        "model": reply.model,
        "system_fingerprint": BUILD,
    }


def finish_reason(choice: Choice) -> str:
    if choice.result.stop_type not in ("eos", "word"):
        return "length"
    return "tool_calls" if choice.blocks("call") else "stop"


def usage(reply: Reply) -> Json:
    read, written = reply.total("prompt_tokens"), reply.total("predicted")
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": reply.total("cached")},
        "completion_tokens_details": reply.token_counts(),
    }


def closing_fields(choice: Choice) -> Json:
    return {"timings": choice.result.timings, **choice.notices}


def live_fields(reply: Reply, step: Step) -> Json:
    """What a chunk carries for `return_progress` and `timings_per_token`."""
    counters = step.choice.generation.counters
    if step.piece is None and not step.last:
        if not step.evaluated:  # The engine has gone on, but this report is of the cache alone.
            counters = attrs.evolve(
                counters, evaluated=0, prompt_seconds=0.0, predicted=0, predicted_seconds=0.0
            )
        return {
            "timings": counters.timings(),
            "prompt_progress": {
                "total": counters.prompt_tokens,
                "cache": counters.cached,
                "processed": counters.cached + step.evaluated,
                "time_ms": round(counters.prompt_seconds * 1000),
            },
        }
    if step.piece is None or reply.task.body.raw("timings_per_token") is not True:
        return {}
    cache = reply.engine.usage()
    live = {
        "drafted_by": step.piece.source,
        "draft_depth": counters.draft_depth,
        "context_tokens": counters.prompt_tokens + counters.predicted,
        "cache_bytes": cache.cache_bytes,
        "cache_capacity_bytes": cache.cache_capacity_bytes,
    }
    return {"timings": counters.timings(), "live": live}


def scored(engine: Engine, pieces: Iterable[Piece | None]) -> list[Piece]:
    """Those whose log-probabilities a reply shows."""
    ends = engine.vocabulary.end_tokens
    return [each for each in pieces if each and each.logprob is not None and each.token not in ends]


def logprobs(engine: Engine, pieces: Iterable[Piece | None]) -> Iterator[Json]:
    """One entry at a time, since all of a long reply's would take gigabytes."""

    def entry(token: int, logprob: float) -> Json:
        known = token < len(engine.vocabulary)
        data = engine.vocabulary.piece(token, special=True) if known else b""
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "bytes": list(data),
            "logprob": max(LEAST_LOGPROB, logprob),
        }

    for piece in scored(engine, pieces):
        others = [entry(*pair) for pair in piece.top_logprobs]
        yield entry(piece.token, piece.logprob or 0.0) | {"top_logprobs": others}
