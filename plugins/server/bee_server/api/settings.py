"""A request's settings, as llama-server reports them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bee_core import Engine

from ..fields import Json
from ..task import Task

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
