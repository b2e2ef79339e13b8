"""What the server says of itself."""

from __future__ import annotations

import time

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from bee_core.contracts.replies import ChatTraits

from ..fields import Fields, Json
from ..service import Service
from ..web.errors import HttpError
from . import shapes
from .settings import generation_settings

_STARTED = int(time.time())


def health(service: Service, query: Fields) -> Json:
    service.check_health()
    return {"status": "ok"}


def models(service: Service, query: Fields) -> Json:
    """In OpenAI's shape under `data`, and in Ollama's under `models`."""
    engine, (name, *aliases) = service.engine, service.names
    family = engine.metadata.get("general.architecture", "")
    meta = {
        "vocab_type": 1 if engine.metadata.get("tokenizer.ggml.model") == "llama" else 2,
        "n_vocab": engine.vocabulary_size,
        "n_ctx": engine.context_size,
        "n_ctx_train": engine.trained_context,
        "n_embd": engine.metadata.get(f"{family}.embedding_length"),
        **service.model_size,
    }
    details = {"format": "gguf", "family": family, "families": [family]}
    details |= dict.fromkeys(("parent_model", "parameter_size", "quantization_level"), "")
    ollama = {
        "name": name,
        "model": name,
        "type": "model",
        "tags": [""],
        "capabilities": ["completion", *["multimodal"] * engine.takes_images],
        "details": details,
        **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
    }
    openai = {"id": name, "aliases": aliases, "tags": [], "object": "model", "created": _STARTED}
    # Clients recognise llama-server by this owner, and then read /props.
    data = [openai | {"owned_by": "llamacpp", "meta": meta}]
    return {"object": "list", "data": data, "models": [ollama]}


def model(service: Service, query: Fields) -> Json:
    if (name := query.need("name", str)) not in service.names:
        raise HttpError(404, f"The model {name!r:.100} was not found. See /v1/models.")
    entry: Json = models(service, query)["data"][0]
    return entry


def props(service: Service, query: Fields) -> Json:
    engine = service.engine
    settings, vocabulary = engine.settings, engine.vocabulary
    params = generation_settings(engine, service.read_task(Fields({})), settings)
    bos, eos = (
        "" if token is None else engine.detokenize([token])
        for token in (vocabulary.bos, vocabulary.eos)
    )
    return {
        "default_generation_settings": {"params": params, "n_ctx": engine.context_size},
        "total_slots": engine.parallel,
        "model_alias": service.names[0],
        "model_path": settings["model"],
        "modalities": {"vision": engine.takes_images, "audio": False},
        "media_marker": "",
        "endpoint_slots": settings["slots"],
        "endpoint_props": False,
        "endpoint_metrics": settings["metrics"],
        "webui": settings["webui"],
        "webui_settings": {},
        "chat_template": "" if engine.embedder else engine.chat_template,
        "chat_template_caps": {} if engine.embedder else _capabilities(engine.chat_traits),
        "bos_token": bos,
        "eos_token": eos,
        "build_info": shapes.BUILD,
        "is_sleeping": False,
        "device": engine.device,
        "pooling": engine.embedder and engine.embedder.pooling,
        "strategies": engine.strategies,
        "cache_types": [settings["cache_type_k"], settings["cache_type_v"]],
    }


def _capabilities(traits: ChatTraits | None) -> Json:
    if traits is None:
        return {}
    return {
        "supports_system_role": traits.system,
        "supports_tools": traits.tools,
        "supports_tool_calls": traits.tools,
        "supports_object_arguments": traits.tools,
        "supports_parallel_tool_calls": traits.parallel_calls,
        "supports_preserve_reasoning": traits.keeps_thoughts,
        "supports_string_content": True,
        "supports_typed_content": False,
        "supports_thinking": traits.thinks,
        "reply_format": traits.reply_format,
    }


def slots(service: Service, query: Fields) -> list[Json]:
    if not service.engine.settings["slots"]:
        raise HttpError(501, "This server does not show its slots. Start it without --no-slots.")
    shown = [_slot(service, number) for number in range(service.engine.parallel)]
    if "fail_on_no_slot" in query and all(slot["is_processing"] for slot in shown):
        raise HttpError(503, "no slot available")
    return shown


def _slot(service: Service, number: int) -> Json:
    engine = service.engine
    slot: Json = {
        "id": number,
        "n_ctx": engine.context_size,
        "speculative": bool(engine.strategies),
    }
    if number not in service.latest:
        return slot | {"is_processing": False}
    task_number, task, generation = service.latest[number]
    busy = not generation.done and generation.slot == number
    written = generation.counters.predicted
    params = generation_settings(engine, task, generation.settings)
    del params["dry_sequence_breakers"]
    progress = {
        "has_next_token": busy,
        "has_new_line": bool(generation.result and "\n" in generation.result.text),
        "n_remain": generation.max_tokens - written if busy else -1,
        "n_decoded": written if busy else 0,
    }
    return slot | {
        "is_processing": busy,
        "id_task": task_number,
        "params": params,
        "next_token": [progress],
    }


def metrics(service: Service, query: Fields) -> Response:
    if not service.engine.settings["metrics"]:
        raise HttpError(501, "This server does not offer metrics. Start it with --metrics.")
    headers = {"Process-Start-Time-Unix": str(_STARTED)}
    return Response(service.metrics.page(), headers=headers, media_type=CONTENT_TYPE_LATEST)
