"""The keywords of `Engine`'s methods, typed so that an editor completes them.

Plugins add options of their own, and flags have aliases, so each method has a second overload
that takes any keyword.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..contracts.steering import Constraint, Guard, GuardType
from .generation import Generation

Path = str | os.PathLike[str]


class _PerRequest(TypedDict, total=False):
    max_tokens: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    min_keep: int | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: str | Sequence[str] | None
    xtc_probability: float | None
    xtc_threshold: float | None
    top_nsigma: float | None
    dynatemp_range: float | None
    dynatemp_exp: float | None
    mirostat: int | None
    mirostat_ent: float | None
    mirostat_lr: float | None
    samplers: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float] | str] | str | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    special: bool | None
    parse_special: bool | None
    cache_prompt: bool | None
    reasoning: Literal["on", "off", "auto"] | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    spec_draft_n_max: int | None
    spec_draft_n_min: int | None
    spec_draft_p_min: float | None


class GenerateOptions(_PerRequest, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "required", "none"] | str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | None
    strict: bool
    grammar: str | None
    split_reasoning: bool
    constraint: Constraint | None
    guards: Mapping[str, Guard | GuardType] | None
    top_logprobs: int | None
    max_branches: int | None
    listener: Callable[[Generation], None] | None
    slot: int | None


class LoadOptions(_PerRequest, total=False):
    hf_repo: str | None
    hf_file: str | None
    mmap: bool | None
    mlock: bool | None
    backend: str | None
    device: str | None
    gpu_layers: int | str | None
    threads: int | None
    threads_batch: int | None
    batch_size: int | None
    ubatch_size: int | None
    parallel: int | None
    ctx_size: int | str | None
    cache_type_k: str | None
    cache_type_v: str | None
    cache_type_k_swa: str | None
    cache_type_v_swa: str | None
    cache_bits: float | None
    kv_tail_tokens: int | str | None
    fit: bool | None
    cache_ram: int | None
    cache_disk: int | None
    ctx_checkpoints: int | None
    spec_type: str | Sequence[str] | None
    spec_draft_model: Path | None
    spec_draft_hf: str | None
    spec_dm_controller: str | None
    chat_template: str | None
    chat_template_file: Path | None
