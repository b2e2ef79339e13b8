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
    "dynatemp_range", "xtc_probability", "xtc_threshold", "mirostat", "samplers",
)  # fmt: skip
# llama-server's settings for what Bee lacks, at the values that turn it off.
_FIXED_SETTINGS: Json = {
    "n_keep": 0, "n_discard": 0, "grammar_lazy": False, "grammar_triggers": [], "lora": [],
    "preserved_tokens": [], "generation_prompt": "", "post_sampling_probs": False,
    "backend_sampling": False, "speculative.p_split": 0.0, "adaptive_target": -1.0,
    "adaptive_decay": 0.9,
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
        "top_n_sigma": settings["top_nsigma"],
        "dynatemp_exponent": settings["dynatemp_exp"],
        "mirostat_tau": settings["mirostat_ent"],
        "mirostat_eta": settings["mirostat_lr"],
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
