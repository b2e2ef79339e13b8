"""Listing, showing, pulling and deleting models."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import math
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bee_core import ModelError
from bee_core.loading.gguf_file import open_gguf

from .upstream import Upstream
from .wire import Json, OllamaError, field, timestamp

_NEVER = 2**33  # As a time: a year that no model's stay reaches.
_POLL_SECONDS = 0.5


async def find(upstream: Upstream, body: Json) -> Json:
    """The entry of /v1/models that the request names."""
    name = _name(body)
    wanted = {name.lower(), name.lower().removesuffix(":latest")}
    entries = await _entries(upstream)
    named = [each for each in entries if each["id"] == name]
    for entry in named or entries:
        names = (entry["id"], entry["id"].removesuffix(".gguf"), *entry["aliases"])
        if wanted.intersection(map(str.lower, names)):
            return entry
    raise OllamaError(404, f"model {name!r:.100} not found")


async def tags(upstream: Upstream, body: Json) -> Json:
    return {"models": [await _summary(upstream, each) for each in await _entries(upstream)]}


async def running(upstream: Upstream, body: Json) -> Json:
    return {
        "models": [
            await _summary(upstream, entry)
            | {
                "expires_at": timestamp(min(entry.get("expires") or _NEVER, _NEVER)),
                "size_vram": entry.get("memory", {}).get("device", 0),
                "context_length": entry["meta"]["n_ctx"],
            }
            for entry in await _entries(upstream)
            if "meta" in entry  # Only a loaded model has it.
        ]
    }


async def show(upstream: Upstream, body: Json) -> Json:
    entry = await _located(upstream, await find(upstream, body))
    summary, header = await _summary(upstream, entry), await _header(entry)
    template = header.get("tokenizer.chat_template", "")
    modalities = entry["architecture"]
    replies = "text" in modalities["output_modalities"]
    able = {
        "completion": replies,
        "tools": replies and "tools" in template,
        "thinking": replies and re.search(r"<think>|enable_thinking|<\|channel", template),
        "vision": "image" in modalities["input_modalities"],
        "insert": replies and header.get("fills in"),
        "embedding": "embedding" in modalities["output_modalities"],
    }
    return {
        "modified_at": summary["modified_at"],
        "details": summary["details"],
        "template": template,
        "modelfile": f"FROM {entry['path']}\n",
        "parameters": "",
        "model_info": {key: value for key, value in header.items() if "." in key},
        "capabilities": [name for name, has in able.items() if has],
    }


async def pull(upstream: Upstream, body: Json) -> AsyncIterator[Json]:
    try:
        await find(upstream, body)
    except OllamaError:
        name = _name(body)
        await upstream.call("POST /models", {"model": name})
        yield {"status": f"pulling {name}"}
        while (status := await _status(upstream, name)).get("value") == "downloading":
            await asyncio.sleep(_POLL_SECONDS)
        if status.get("value") == "incomplete":
            raise OllamaError(500, status["error"]) from None
    yield {"status": "success"}


async def delete(upstream: Upstream, body: Json) -> Json:
    await upstream.call("DELETE /models", model=(await find(upstream, body))["id"])
    return {}


def _name(body: Json) -> str:
    name: str | None = field(body, "model", str) or field(body, "name", str)
    if not name:
        raise OllamaError(400, "model is required")
    return name


async def _entries(upstream: Upstream) -> list[Json]:
    listed = (await upstream.call("GET /v1/models"))["data"]
    absent = ("downloading", "incomplete")
    return [each for each in listed if each.get("status", {}).get("value") not in absent]


async def _status(upstream: Upstream, name: str) -> Json:
    listed = (await upstream.call("GET /v1/models"))["data"]
    return next((each["status"] for each in listed if each["id"] == name), {})


async def _located(upstream: Upstream, entry: Json) -> Json:
    """The router's entries name their file and their modalities. A lone model's /props does."""
    if "path" in entry:
        return entry
    props = await upstream.call("GET /props")
    output = {None: "text", "rank": "rank"}.get(props.get("pooling"), "embedding")
    inputs = ["text", "image"] if props["modalities"]["vision"] else ["text"]
    architecture = {"input_modalities": inputs, "output_modalities": [output]}
    size = entry["meta"]["size"]
    return entry | {"path": props["model_path"], "size": size, "architecture": architecture}


async def _summary(upstream: Upstream, entry: Json) -> Json:
    entry = await _located(upstream, entry)
    header = await _header(entry)
    family, count = header.get("general.architecture", ""), header.get("general.parameter_count", 0)
    kinds = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    identity = f"{entry['path']}:{entry['size']}:{header.get('modified')}"
    return {
        "name": entry["id"],
        "model": entry["id"],
        "modified_at": timestamp(header.get("modified", 0)),
        "size": entry["size"],
        # Not of the contents, which would take minutes, but it changes when they do.
        "digest": hashlib.sha256(identity.encode(errors="replace")).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": family,
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M",
            "quantization_level": kinds.get(header.get("general.file_type", -1), "unknown"),
        },
    }


async def _header(entry: Json) -> Json:
    """Nothing for a model that is not downloaded yet, or is damaged: loading it will say so."""
    with contextlib.suppress(ModelError, OSError):
        path = Path(entry["path"] or "")
        return await asyncio.to_thread(lambda: _read_header(path, path.stat().st_mtime))
    return {}


@functools.lru_cache(maxsize=1024)
def _read_header(path: Path, modified: float) -> Json:
    """The file's keys without its long lists. A key without a dot is not the file's own."""
    file = open_gguf(path)
    header: dict[str, Any] = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.metadata.items()
        if isinstance(value, str | int)
        or (isinstance(value, float) and math.isfinite(value))
        or (isinstance(value, np.ndarray) and value.dtype.kind != "f" and value.size <= 512)
    }
    count = sum(math.prod(weight.shape) for weight in file.weights.values())
    tokens = file.metadata.get("tokenizer.ggml.tokens", ())
    fills_in = "tokenizer.ggml.fim_pre_token_id" in header or "<|fim_prefix|>" in tokens
    return header | {"general.parameter_count": count, "modified": modified, "fills in": fills_in}
