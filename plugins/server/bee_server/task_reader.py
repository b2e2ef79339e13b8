"""Reading the fields that llama-server takes on every route."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import attrs

from bee_core import RequestError
from bee_core.contracts.model import Vocabulary
from bee_core.logs import get_logger

from .fields import Fields, Json
from .options import REASONING_FORMATS
from .task import Task

log = get_logger("server")

MOST_CHOICES = 16
MOST_LOGPROBS = 100
MOST_STOPS, LONGEST_STOP = 256, 1024

# A later name wins over an earlier one.
_ALIASES = {
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "stop_sequences": "stop",
    "top_n_sigma": "top_nsigma",
    "dynatemp_exponent": "dynatemp_exp",
    "mirostat_tau": "mirostat_ent",
    "mirostat_eta": "mirostat_lr",
    "speculative.n_max": "spec_draft_n_max",
    "speculative.n_min": "spec_draft_n_min",
    "speculative.p_min": "spec_draft_p_min",
}
# What Bee lacks, and the values that turn it off. Any other value would change the reply.
_LACKING: Mapping[str, tuple[object, ...]] = {
    "adaptive_target": (-1,),
    "post_sampling_probs": (False,),
    "grammar_lazy": (False,),
    "n_indent": (0,),
    "lora": ([],),
    "echo": (False,),
}
_IDLE = ("n_keep", "n_discard", "n_cache_reuse")


@attrs.frozen(eq=False)
class TaskReader:
    settings: Mapping[str, Any]
    option_names: tuple[str, ...]  # Of every option that a request may set, a plugin's too.
    vocabulary: Vocabulary

    def __call__(self, body: Fields) -> Task:
        _check_support(body)
        body = _with_flat_speculation(body)
        settings, options = self.settings, self._options(body)
        budget = body.count("thinking_budget_tokens", -1)
        task = Task(
            options=options,
            stream=body.get("stream", False),
            choices=body.count("n_cmpl", 1, MOST_CHOICES) or body.count("n", 1, MOST_CHOICES) or 1,
            schema=body.need("json_schema", dict) if "json_schema" in body else None,
            gbnf=body.get("grammar", ""),
            top_logprobs=body.count("n_probs", 0, MOST_LOGPROBS) or None,
            max_branches=self._branches(body),
            slot=self._slot(body),
            reasoning_format=body.word(
                "reasoning_format", REASONING_FORMATS, settings["reasoning_format"]
            ),
            reasoning_budget=settings["reasoning_budget"] if budget is None else budget,
            budget_message=settings["reasoning_budget_message"],
            time_limit_ms=body.count("t_max_predict_ms", -1) or -1,
            progress=body.get("return_progress", False),
            body=body,
        )
        effort = body.get("reasoning_effort", settings["reasoning_effort"] or "")
        if isinstance(body.raw("reasoning"), dict):
            effort = body.child("reasoning").get("effort", effort)
        if effort:
            task.set_effort(effort)
        return task

    def _options(self, body: Fields) -> Json:
        names = {name: name for name in self.option_names} | _ALIASES
        options = {option: body.raw(name) for name, option in names.items() if name in body}
        if isinstance(options.get("reasoning"), dict):  # OpenAI's object, not Bee's switch.
            del options["reasoning"]
        if "logit_bias" in body:
            options["logit_bias"] = self._logit_bias(body)
        for name in ("stop", "dry_sequence_breakers"):
            texts = given if isinstance(given := options.get(name, []), list) else [given]
            if len(texts) > MOST_STOPS or any(len(str(text)) > LONGEST_STOP for text in texts):
                raise RequestError(
                    f"'{name}' takes up to {MOST_STOPS} strings of {LONGEST_STOP} characters."
                )
        variables = dict(self.settings["chat_template_kwargs"])
        if (preserve := self.settings["reasoning_preserve"]) is not None:
            variables["preserve_thinking"] = preserve
        options["chat_template_kwargs"] = variables | body.child("chat_template_kwargs").values
        return options

    def _logit_bias(self, body: Fields) -> list[tuple[object, object]]:
        """OpenAI's object or llama-server's pairs. Text in place of an id means its tokens."""
        given = body.raw("logit_bias")
        if isinstance(given, dict):
            given = [[int(k) if re.fullmatch("[0-9]{1,9}", k) else k, v] for k, v in given.items()]
        if not isinstance(given, list) or not all(type(p) is list and len(p) == 2 for p in given):
            raise body.fault("logit_bias", "an object, or an array of [token, bias] pairs")
        encode = functools.partial(self.vocabulary.encode, add_special=False)
        return [
            (token, bias)
            for key, bias in given
            for token in (encode(key) if isinstance(key, str) else [key])
        ]

    def _slot(self, body: Fields) -> int | None:
        """Only a slot that can be saved is worth the wait: any other reuses the same prefix."""
        if self.settings["slot_save_path"]:
            return number if (number := body.get("id_slot", -1)) >= 0 else None
        if body.raw("id_slot") not in (None, 0, -1):
            report_idle("Without --slot-save-path, the request field 'id_slot'")
        return None

    def _branches(self, body: Fields) -> int | None:
        branches = body.count("speculative.branch_budget", 0)
        if branches is None and (total := body.count("speculative.tree_budget", 0)) is not None:
            depth: int = body.get("speculative.n_max", self.settings["spec_draft_n_max"])
            return max(0, total - depth)
        return branches


def _with_flat_speculation(body: Fields) -> Fields:
    nested = body.child("speculative").values
    return Fields({f"speculative.{name}": value for name, value in nested.items()} | body.values)


def _check_support(body: Fields) -> None:
    for name, off in _LACKING.items():
        if name in body and body.raw(name) not in off:
            raise RequestError(f"Bee does not support '{name}'. Leave it out.")
    for name in _IDLE:
        if body.raw(name) not in (None, 0, -1):
            report_idle(f"The request field '{name}'")


@functools.lru_cache(maxsize=64)
def report_idle(what: str) -> None:
    """Tell the operator, once, of something that clients send and Bee has no use for."""
    log.warning(f"{what} has no effect here.")
