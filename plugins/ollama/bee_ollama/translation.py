"""From Ollama's requests to OpenAI's."""

from __future__ import annotations

import functools

from bee_core.logs import get_logger

from .wire import Json, OllamaError, field

log = get_logger("ollama")

_OPTIONS = {"num_predict": "max_tokens"} | {
    name: name
    for name in (
        *("seed", "stop", "temperature", "top_k", "top_p", "min_p", "typical_p"),
        *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"),
        *("mirostat", "mirostat_tau", "mirostat_eta"),
    )
}


def chat(body: Json) -> Json:
    messages = [_message(each) for each in field(body, "messages", list)]
    return _conversation(body, messages) | {"tools": field(body, "tools", list)}


def generate(body: Json) -> Json:
    """A conversation, or else with `raw` or `suffix` a text to complete."""
    if field(body, "template", str) or field(body, "context", list):
        raise OllamaError(
            400, "'template' and 'context' are not supported. Use /api/chat, or 'raw'."
        )
    prompt, suffix = field(body, "prompt", str) or "", field(body, "suffix", str)
    if field(body, "raw", bool) or suffix:
        if field(body, "images", list) or (field(body, "system", str) and not suffix):
            raise OllamaError(400, "'images' and 'system' need the chat template. Leave out 'raw'.")
        top = _top_logprobs(body)
        return _shared(body) | {"prompt": prompt, "suffix": suffix, "logprobs": top}
    messages = [_message({"role": "user", "content": prompt, "images": body.get("images")})]
    if system := field(body, "system", str):
        messages.insert(0, {"role": "system", "content": system})
    return _conversation(body, messages)


def _conversation(body: Json, messages: list[Json]) -> Json:
    request = _shared(body) | {"messages": messages, "reasoning_format": "deepseek"}
    if (top := _top_logprobs(body)) is not None:
        request |= {"logprobs": True, "top_logprobs": top}
    think = body.get("think")
    if think not in (None, True, False, "low", "medium", "high", "max"):
        raise OllamaError(400, "'think' must be true, false, low, medium, high or max.")
    if think is not None:
        request["reasoning"] = "on" if think else "off"
    return request | {"reasoning_effort": think if isinstance(think, str) else None}


def _shared(body: Json) -> Json:
    request: Json = {"stream": True, "stream_options": {"include_usage": True}}
    for name, value in (field(body, "options", dict) or {}).items():
        if name in _OPTIONS:
            request[_OPTIONS[name]] = value
        elif value is not None:
            _report_idle(name[:40])
    if wanted := body.get("format"):
        if wanted != "json" and not isinstance(wanted, dict):
            raise OllamaError(400, "'format' must be \"json\" or a JSON schema.")
        schema = {"type": "object"} if wanted == "json" else wanted
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return request


def _top_logprobs(body: Json) -> int | None:
    return (field(body, "top_logprobs", int) or 0) if field(body, "logprobs", bool) else None


def _message(given: object) -> Json:
    text, images = field(given, "content", str) or "", field(given, "images", list) or ()
    pictures = [{"type": "image_url", "image_url": f"data:;base64,{each}"} for each in images]
    calls = [
        {"id": field(call, "id", str), "function": field(call, "function", dict)}
        for call in field(given, "tool_calls", list) or ()
    ]
    return {
        "role": (field(given, "role", str) or "").lower(),
        "content": [*pictures, {"type": "text", "text": text}] if pictures else text,
        "reasoning_content": field(given, "thinking", str) or None,
        "name": field(given, "tool_name", str),
        "tool_call_id": field(given, "tool_call_id", str),
        "tool_calls": calls,
    }


@functools.lru_cache(maxsize=64)
def _report_idle(option: str) -> None:
    flag = "--ctx-size" if option == "num_ctx" else "the server's flags"
    log.warning(f"The request option {option!r} has no effect. A model is loaded by {flag}.")
