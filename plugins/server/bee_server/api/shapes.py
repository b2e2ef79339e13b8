"""Fields that several dialects share."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable, Mapping
from typing import Any

from bee_core import Engine, Piece

from ..fields import Fields, Json, new_id
from ..reply import Choice, Reply, Step
from ..task import Chat, Task, Tool, check_length

BUILD = f"bee-{importlib.metadata.version('bee-core')}"
LEAST_LOGPROB = -9999.0  # JSON has no infinity.

_SHOWN_SETTINGS = (
    "temperature", "top_k", "top_p", "min_p", "typical_p", "min_keep", "repeat_last_n",
    "repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier", "dry_base",
    "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "max_tokens", "ignore_eos",
)  # fmt: skip
# llama-server's settings for what Bee lacks, at the values that turn it off.
_FIXED_SETTINGS: Json = {
    "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "top_n_sigma": -1.0, "xtc_probability": 0.0,
    "xtc_threshold": 0.1, "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "n_keep": 0,
    "n_discard": 0, "grammar_lazy": False, "grammar_triggers": [], "preserved_tokens": [],
    "generation_prompt": "", "post_sampling_probs": False, "backend_sampling": False, "lora": [],
    "speculative.p_split": 0.0,
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "temperature"],
}  # fmt: skip


def read_prompts(engine: Engine, body: Fields) -> list[list[int]]:
    """Text, ids, a mixture of the two, or an array of such prompts."""
    given = body.raw("prompt")
    if given is None:
        body.need("prompt", str)
    several = isinstance(given, list) and given and not any(type(each) is int for each in given)
    prompts = []
    for prompt in given if several else [given]:
        tokens: list[int] = []
        for part in prompt if isinstance(prompt, list) else [prompt]:
            if type(part) is int:
                tokens.append(part)
            elif isinstance(part, str):
                check_length(len(part), engine.context_size)
                tokens += engine.tokenize(part, add_special=not tokens)
            else:
                raise body.fault("prompt", "text, token ids, or an array of prompts")
        prompts.append(tokens)
    return prompts


def read_tool_choice(chat: Chat, body: Fields) -> None:
    """OpenAI's, with the name either beside the type or under `function`."""
    chat.parallel_calls = body.flag("parallel_tool_calls")
    if isinstance(body.raw("tool_choice"), dict):
        choice = body.child("tool_choice")
        choice.word("type", ("function",), "function")
        named = choice.child("function") if "function" in choice else choice
        chat.tool_choice, chat.named_tool = "required", named.need("name", str)
    elif (word := body.word("tool_choice", ("auto", "required", "none"), "auto")) != "auto":
        chat.tool_choice = "required" if word == "required" else "none"


def read_format(task: Task, wanted: Fields) -> None:
    """OpenAI's `response_format`, with the schema either beside the type or under it."""
    if wanted.word("type", ("text", "json_object", "json_schema"), "text") != "text":
        holder = wanted.child("json_schema") if "json_schema" in wanted else wanted
        task.schema = holder.get("schema", {"type": "object"})
        task.strict = holder.get("strict", False)


def read_function(tool: Fields) -> Tool:
    tool.word("type", ("function",), "function")
    return Tool.read(tool.child("function") if "function" in tool else tool)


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
    return {"timings": choice.result.timings, **choice.guard_fields}


def live_fields(reply: Reply, step: Step) -> Json:
    """What a chunk carries for `return_progress` and `timings_per_token`."""
    counters = step.choice.generation.counters
    if step.piece is None and not step.last:
        return {
            "prompt_progress": {
                "total": counters.prompt_tokens,
                "cache": counters.cached,
                "processed": counters.cached + counters.evaluated,
                "time_ms": round(counters.prompt_seconds * 1000),
            }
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


def logprobs(engine: Engine, pieces: Iterable[Piece | None]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        known = token < len(engine.vocabulary)
        data = engine.vocabulary.piece(token, special=True) if known else b""
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "bytes": list(data),
            "logprob": max(LEAST_LOGPROB, logprob),
        }

    return [
        entry(piece.token, piece.logprob)
        | {"top_logprobs": [entry(*t) for t in piece.top_logprobs]}
        for piece in pieces
        if piece and piece.logprob is not None and piece.token not in engine.vocabulary.end_tokens
    ]


def generation_settings(engine: Engine, task: Task, settings: Mapping[str, Any]) -> Json:
    """Under llama-server's names. Nothing that a client wrote is here, as /slots shows it."""
    depth, branches = engine.draft_limit
    return {
        **_FIXED_SETTINGS,
        **{name: settings[name] for name in _SHOWN_SETTINGS},
        **{name: value for name, value in settings.items() if name.startswith("reasoning_loop_")},
        **{
            f"speculative.{name.removeprefix('spec_')}": value
            for name, value in settings.items()
            if name.startswith("spec_dm_")
        },
        "seed": 2**32 - 1 if settings["seed"] == -1 else settings["seed"],
        "n_predict": settings["max_tokens"],
        "stream": task.stream,
        "n_probs": task.top_logprobs or 0,
        "timings_per_token": task.body.raw("timings_per_token") is True,
        "chat_format": "Tools" if task.chat and task.chat.tools else "Content-only",
        "reasoning_format": task.reasoning_format,
        "reasoning_in_content": task.reasoning_format == "deepseek-legacy",
        "speculative.type": ",".join(engine.strategies) or "none",
        "speculative.dm_controller": settings["spec_dm_controller"] or "auto",
        "speculative.n_max": min(settings["spec_draft_n_max"], depth or 2**31),
        "speculative.n_min": settings["spec_draft_n_min"],
        "speculative.p_min": settings["spec_draft_p_min"],
        "speculative.branch_budget": min(
            branches, branches if task.max_branches is None else task.max_branches
        ),
        "speculative.draft_topk": settings.get("spec_draft_top_k") or 1,
    }
