"""llama-server's /infill: a completion between a prefix and a suffix."""

from __future__ import annotations

from ..fields import Fields
from ..infill_prompt import InfillPrompt
from ..service import Service
from ..task import Task
from . import native
from .native import stream, whole

__all__ = ["read", "stream", "whole"]


def read(service: Service, body: Fields) -> Task:
    prompt = InfillPrompt(service.engine)
    prefix, suffix = body.need("input_prefix", str), body.need("input_suffix", str)
    extras = [
        (each.get("filename", "tmp"), each.need("text", str))
        for each in body.children("input_extra")
    ]
    typed = prompt.plain(body.get("prompt", ""))
    task = native.read(service, Fields(body.values | {"prompt": ""}))
    limit = task.options.get("max_tokens", service.engine.settings["max_tokens"])
    reply_tokens = limit if isinstance(limit, int) else 0  # The engine refuses a bad one.
    task.prompts = [prompt.with_context(prefix, typed, suffix, extras, reply_tokens)]
    return task
