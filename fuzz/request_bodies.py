"""The body of a request to each route, through the whole application but with no socket.

The first byte picks the route, and the second the chat template.
"""

import asyncio
import functools
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from bee_server import app
from bee_server.images import Images
from bee_server.service import Service
from bee_server.web.access import Access
from starlette.types import ASGIApp, Message

from bee_core import Engine, hookimpl
from bee_core.cli.arguments import Arguments
from bee_core.contracts.steering import GuardContext, GuardType, Intervention
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import CHATML, write_tiny_model
from bee_core.text import chat_template  # noqa: F401 - Loaded late, and so not instrumented.

from . import documents, request_seeds
from .files import TINY

ROUTES = [paths.split()[0] for paths in (*app.GENERATING, *app.POSTED)]
FOLDER = Path(__file__).absolute().parent.parent / "plugins/server/tests/templates"
TEMPLATES = [CHATML, *(path.read_text() for path in sorted(FOLDER.glob("*.jinja")))]
REPLY_TOKENS = 6
# What a server needs for these routes, which would otherwise answer 501.
FLAGS = {
    "/embedding": "--embeddings --pooling mean",
    "/v1/embeddings": "--embeddings --pooling mean",
    "/rerank": "--reranking",
}
INFILL = {f"tokenizer.ggml.fim_{role}_token_id": n for n, role in enumerate(("pre", "suf", "mid"))}

_mutate_body = documents.mutator(request_seeds.WORDS, raw_share=0.05)


class Brevity:
    """A guard that ends each reply early, whatever length its request asks for."""

    def __init__(self, context: GuardContext) -> None:
        self._left = REPLY_TOKENS

    def review(self, token: int) -> Intervention | None:
        return None if self._left > 0 else Intervention(stop="brevity")

    def advance(self, token: int, forced: bool) -> None:
        self._left -= 1

    def report(self) -> dict[str, Any]:
        return {}

    @staticmethod
    @hookimpl
    def bee_guards() -> list[GuardType]:
        return [GuardType("brevity", "keeps replies short", Brevity)]


@functools.cache
def _server(template: str, flags: str) -> ASGIApp:
    registry = Registry.discover([Brevity])
    options = TINY | {"chat_template": template, "layers": 1, "metadata": INFILL}
    if "--reranking" in flags:
        options["tensors"] = {"cls.output.weight": np.ones((2, TINY["width"]))}
    path = write_tiny_model(f"{abs(hash((template, flags)))}.gguf", "qwen3", **options)
    words = f"-m {path} --backend cpu -t 1 -c 2048 -np 2 --metrics {flags}".split()
    settings = Arguments(registry, registry.commands["serve"]).parse(words, {})
    served = app.App(settings, Access(settings))
    served.service = Service(Engine(settings, registry), registry, Images(settings))
    threading.Thread(target=served.service.run, args=[threading.Event()], daemon=True).start()
    return served.asgi()


async def _call(server: ASGIApp, method: str, path: str, body: bytes = b"") -> tuple[int, bytes]:
    incoming, sent = asyncio.Queue[Message](), []
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
    await server(scope, incoming.get, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


async def _exchange(server: ASGIApp, route: str, body: bytes) -> bool:
    status, answer = await _call(server, "POST", route, body)
    # What a request leaves behind is shown to every other client.
    slots_status, slots = await _call(server, "GET", "/slots")
    assert (status, slots_status) in ((200, 200), (400, 200)), answer
    events = [line[6:] for line in answer.split(b"\n") if line.startswith(b"data: {")]
    for text in (*(events or [answer]), slots):
        value = json.loads(text, parse_constant=_not_json)
        assert "error" not in value or value["error"]["code"] == 400, text
    return status == 200


def _not_json(word: str) -> None:
    raise AssertionError(f"the answer holds {word}, which is not JSON")


def seeds() -> Iterator[bytes]:
    for number, route in enumerate(ROUTES):
        for template in range(len(TEMPLATES)):
            for body in request_seeds.BODIES[route]:
                yield bytes([number, template]) + documents.encode(body | {"stream": template > 1})


def mutate(data: bytes, random: Random, raw: documents.RawMutator) -> bytes:
    return data[:2] + _mutate_body(data[2:], random, raw)


def check(data: bytes) -> bool:
    route = ROUTES[sum(data[:1]) % len(ROUTES)]
    template = TEMPLATES[0 if route in FLAGS else sum(data[1:2]) % len(TEMPLATES)]
    server = _server(template, FLAGS.get(route, "--spec-type copyspec"))
    return asyncio.run(_exchange(server, route, data[2:]))
