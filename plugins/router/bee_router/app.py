"""The router's routes. Any other request goes to the model that it names."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.metadata
import json
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from bee_core import BeeError, RequestError
from bee_core.contracts.options import Parser, Settings, real, switch
from bee_core.contracts.serving import AsgiApp
from bee_core.logs import get_logger
from bee_core.plugins.registry import Registry

from .catalog import Entry, scan
from .forwarding import forward
from .options import names_a_model
from .pool import STATUS_PATHS, Model, Pool
from .processes import output_of

log = get_logger("router")

Json = dict[str, Any]

_STARTED = int(time.time())
_SUCCESS = {"success": True}


class _UnknownModelError(RequestError):
    pass


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[AsgiApp]:
    with tempfile.TemporaryDirectory(prefix="bee-") as sockets:  # Closed to other users.
        router = Router(settings, Path(sockets))
        try:
            await router.start()
            yield router
        finally:
            await router.close()


class Router:
    """With `-m` and `--sleep-idle-seconds` it holds that one model, and passes for its server."""

    def __init__(self, settings: Settings, sockets: Path) -> None:
        self._settings = settings
        self._stores = list(Registry.discover().stores.values())
        self._pool = Pool(settings, sockets, self._announce)
        self._single = names_a_model(settings)
        self._models: dict[str, Model] = {}
        self._downloads: dict[str, asyncio.Task[None]] = {}
        self._listeners: set[asyncio.Queue[Json]] = set()
        self._routes: dict[str, Callable[[Request], Awaitable[Json | Response]]] = {
            "GET /models": self._list,
            "POST /models/reload": self._list,
            "POST /models/load": self._load,
            "POST /models/unload": self._unload,
            "POST /models": self._download,
            "DELETE /models": self._delete,
            "GET /models/sse": self._events,
        }

    async def start(self) -> None:
        await self._scan()
        models = self._models.values()
        runs = [self._pool.load(each) for each in models if each.entry.preset.load_on_startup]
        if self._single:
            await runs[0].settled.wait()
            if runs[0].failure:
                raise runs[0].failure
        elif models:
            log.info(f"Serving on demand: {', '.join(self._models)}")
        else:
            log.warning("No models yet. Use -m, -hf or --models-dir, or `bee models pull`.")

    async def close(self) -> None:
        for download in self._downloads.values():
            download.cancel()
        await asyncio.gather(self._pool.close(), *self._downloads.values(), return_exceptions=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"].removeprefix("/v1")
        route = None if self._single else self._routes.get(f"{request.method} {path}")
        asks_of_one = self._single or "model" in request.query_params
        answer: Json | Response | None
        try:
            if route:
                answer = await route(request)
            elif path == "/health":
                answer = {"status": "ok"}
            elif request.method == "GET" and path == "/props" and not asks_of_one:
                answer = self._props()
            elif request.method == "GET" and path.startswith("/models/") and not self._single:
                answer = self._describe(await self._find(path.removeprefix("/models/")))
            else:
                answer = await self._pass_on(request, path, send)
        except _UnknownModelError as fault:
            if path != "/models/load" and not (request.method == "GET" and "/models/" in path):
                raise
            error = {"code": 404, "message": str(fault), "type": "not_found_error"}
            answer = JSONResponse({"error": error}, 404)
        if answer is not None:
            response = JSONResponse(answer) if isinstance(answer, dict) else answer
            await response(scope, receive, send)

    async def _pass_on(self, request: Request, path: str, send: Send) -> Response | None:
        """None once the model itself has answered."""
        if self._single:
            [model] = self._models.values()
        else:
            model = await self._find(await _name_in(request))
        only_looks = request.method == "GET" and path in STATUS_PATHS
        if only_looks and model.run and model.run.server:
            await forward(model.run.server, request, send)
            return None
        if only_looks and path in model.answers and (self._single or model.state == "sleeping"):
            return _remembered(model, path)
        autoload = _parameter(request, "autoload", switch, self._settings["models_autoload"])
        if model.state == "unloaded" and not autoload and not self._single:
            raise RequestError(f"{model.entry.name} is not loaded. Post it to /models/load first.")
        async with self._pool.use(model, _parameter(request, "keep_alive", real(), None)) as server:
            await forward(server, request, send)
        return None

    def _props(self) -> Json:
        return {
            "role": "router",
            "max_instances": self._settings["models_max"],
            "models_autoload": self._settings["models_autoload"],
            "model_alias": "bee",
            "model_path": "none",
            "build_info": f"bee-{importlib.metadata.version('bee-core')}",
            "default_generation_settings": {"params": {}, "n_ctx": 0},
        }

    async def _list(self, request: Request) -> Json:
        await self._scan()
        listed = (each for each in self._models.values() if each.entry.listed)
        return {"object": "list", "data": list(map(self._describe, listed))}

    async def _load(self, request: Request) -> Json:
        model = await self._find(await _name_in(request))
        if model.run:
            raise RequestError(f"{model.entry.name} is already running.")
        self._pool.load(model)
        return _SUCCESS

    async def _unload(self, request: Request) -> Json:
        model = await self._find(await _name_in(request))
        if not model.run and model.state != "sleeping":
            raise RequestError(f"{model.entry.name} is not running.")
        await asyncio.shield(self._pool.unload(model))
        return _SUCCESS

    async def _download(self, request: Request) -> Json:
        name = await _name_in(request)
        if name not in self._downloads and not (name in self._models and self._models[name].run):
            model = self._models[name] = Model(Entry(name, ()), "downloading")
            self._downloads[name] = asyncio.create_task(self._pull(model))
        return _SUCCESS

    async def _pull(self, model: Model) -> None:
        self._announce(model)
        try:
            await output_of("models", "pull", "--", model.entry.name)
        except BeeError as fault:
            model.failure = fault
        model.state = "incomplete" if model.failure else "unloaded"
        del self._downloads[model.entry.name]
        self._announce(model)

    async def _delete(self, request: Request) -> Json:
        model = await self._find(await _name_in(request))
        if not self._describe(model)["can_remove"]:
            raise RequestError(f"{model.entry.name} was not pulled by Bee, which only reads it.")
        await self._pool.unload(model)
        await output_of("models", "rm", "--", model.entry.name)
        await self._scan()
        return _SUCCESS

    async def _events(self, request: Request) -> Response:
        async def events() -> AsyncIterator[str]:
            queue: asyncio.Queue[Json] = asyncio.Queue()
            self._listeners.add(queue)
            try:
                yield ": listening\n\n"
                while True:
                    yield f"data: {json.dumps(await queue.get())}\n\n"
            finally:
                self._listeners.remove(queue)

        return StreamingResponse(events(), media_type="text/event-stream")

    def _announce(self, model: Model) -> None:
        data = {"status": model.state, **_failure(model)}
        for queue in self._listeners:
            queue.put_nowait({"model": model.entry.name, "event": "model_status", "data": data})

    async def _scan(self) -> None:
        """A running model keeps its flags until it next loads, and stays listed until it leaves."""
        entries = await asyncio.to_thread(scan, self._settings, self._stores)
        known = self._models
        self._models = {each.name: known.get(each.name) or Model(each) for each in entries}
        for entry in entries:
            self._models[entry.name].entry = entry
        busy = ("loading", "loaded", "downloading", "incomplete")
        self._models |= {name: each for name, each in known.items() if each.state in busy}

    async def _find(self, name: str) -> Model:
        if self._match(name) is None:
            await self._scan()
        if (model := self._match(name)) is None:
            raise _UnknownModelError(f"The model {name!r:.100} was not found. See /models.")
        if model.state == "downloading":
            raise RequestError(f"{name} is still downloading. Try again when it is done.")
        return model

    def _match(self, name: str) -> Model | None:
        """Its own name comes before another's alias. Ollama's clients add `:latest`."""
        models = [each for each in self._models.values() if each.state != "incomplete"]
        wanted = {name.lower(), name.lower().removesuffix(":latest")}
        found = [
            *(each for each in models if each.entry.name == name),
            *(each for each in models if each.entry.name.lower() in wanted),
            *(each for each in models if wanted.intersection(map(str.lower, each.entry.aliases))),
        ]
        return next(iter(found), None)

    def _describe(self, model: Model) -> Json:
        entry, stored = model.entry, model.entry.stored
        described = {
            "id": entry.name,
            "aliases": entry.aliases,
            "tags": entry.preset.tags,
            "object": "model",
            "owned_by": "llamacpp",
            "created": _STARTED,
            "source": stored.source if stored else "preset",
            "can_remove": stored is not None and stored.source == "bee",
            "path": stored and str(stored.path),
            "size": stored.nbytes if stored else 0,
            "architecture": entry.modalities,
            "status": {"value": model.state, "args": entry.words, **_failure(model)},
        }
        if model.run and model.state == "loaded" and "/models" in model.answers:
            described["meta"] = model.answers["/models"].json()["data"][0]["meta"]
            described |= {"memory": model.run.share.needs, "expires": model.run.expires}
        return described


async def _name_in(request: Request) -> str:
    name: object = request.query_params.get("model")
    if request.method == "POST" and name is None:
        try:
            name = json.loads(await request.body()).get("model")
        except (ValueError, AttributeError, RecursionError):
            raise RequestError("The body is not a JSON object. Send one with a 'model'.") from None
    if not name or not isinstance(name, str):
        raise RequestError("The model name is missing. Set 'model' to an id from /models.")
    if not name.isprintable() or len(name) > 1000:
        raise RequestError(f"{name!r:.100} is not a model's name. See /models.")
    return name


def _parameter(request: Request, name: str, parse: Parser, default: object) -> Any:
    try:
        return parse(request.query_params[name]) if name in request.query_params else default
    except ValueError as fault:
        raise RequestError(f"?{name} is wrong: {fault}.") from None


def _failure(model: Model) -> Json:
    if model.failure is None:
        return {}
    status = getattr(model.failure, "status", 2)
    return {"failed": True, "exit_code": status, "error": str(model.failure)}


def _remembered(model: Model, path: str) -> Response:
    answer = model.answers[path]
    if path == "/props":
        return JSONResponse(answer.json() | {"is_sleeping": True}, answer.status_code)
    return Response(answer.content, answer.status_code, media_type=answer.headers["content-type"])
