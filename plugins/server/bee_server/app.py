"""The routes, and the path that every request takes through them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Send

from bee_core.contracts.options import Settings
from bee_core.contracts.serving import ServerExtension

from .api import (
    Dialect,
    anthropic,
    chat,
    completions,
    embeddings,
    infill,
    native,
    responses,
    slot_files,
    status,
)
from .chat_page import page_routes
from .extensions import hand_over, with_prefix
from .fields import Fields
from .limits import EMBEDDED_TOKENS, read_body
from .reply import Reply
from .service import Service
from .web.access import Access
from .web.answers import JsonAnswer
from .web.body import Bodies, JsonResponse
from .web.endpoint import Endpoint
from .web.errors import HttpError
from .web.events import EventStream, while_connected
from .workers import Workers, stop_if_abandoned

T = TypeVar("T")
Query = Callable[[Service, Fields], object]

GENERATING: Mapping[str, Dialect] = {
    "/v1/chat/completions /chat/completions": chat,
    "/v1/completions": completions,
    "/v1/responses /responses": responses,
    "/v1/messages": anthropic,
    "/completion /completions": native,
    "/infill": infill,
}
POSTED: Mapping[str, Query] = {
    "/embedding /embeddings": embeddings.native,
    "/v1/embeddings": embeddings.openai,
    "/rerank /reranking /v1/rerank /v1/reranking": embeddings.rerank,
    "/tokenize": native.tokenize,
    "/detokenize": native.detokenize,
    "/apply-template": chat.apply_template,
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/v1/chat/completions/input_tokens /chat/completions/input_tokens": chat.count_tokens,
    "/v1/responses/input_tokens /responses/input_tokens": responses.count_tokens,
}
PUBLIC: Mapping[str, Query] = {
    "/health /v1/health": status.health,
    "/models /v1/models": status.models,
}
FETCHED: Mapping[str, Query] = {
    "/props": status.props,
    "/v1/models/{name:path}": status.model,
    "/slots": status.slots,
    "/metrics": status.metrics,
}
NOT_OFFERED = {
    "/audio/transcriptions /v1/audio/transcriptions": "audio",
    "/lora-adapters": "LoRA adapters",
    "/props": "changing its properties",
    "/models/load /models/unload": "changing its model",
}


class App:
    """It answers 503 until it is given its `service`, or a `stand_in` for one."""

    def __init__(self, settings: Settings, access: Access) -> None:
        self.service: Service | None = None
        self.stand_in: ASGIApp | None = None
        self.prefix = f"/{settings['api_prefix'].strip('/')}".rstrip("/")
        self._settings = settings
        self._access = access
        self._bodies = Bodies(settings["max_body_mib"], settings["timeout"])
        self._workers = Workers()
        self._reading = 0
        self._replies: set[Reply] = set()

    def asgi(self, extensions: Iterable[ServerExtension] = ()) -> ASGIApp:
        own = self._own_routes()
        inner = with_prefix(Router(own), self.prefix)
        added = [
            Route(self.prefix + key.split()[1], self._extension(app), methods=key.split()[:1])
            for extension in extensions
            for key, app in extension.routes(self._settings, inner).items()
        ]
        router, methods = Router([*added, *own]), ["GET", "POST", "DELETE"]
        return self._access.guard(CORSMiddleware(router, self._access.origins, methods, ["*"]))

    def _own_routes(self) -> list[Route]:
        groups: list[tuple[str, list[str], Endpoint]] = [
            *((paths, ["POST"], self._generating(each)) for paths, each in GENERATING.items()),
            *((paths, ["POST"], self._posted(each)) for paths, each in POSTED.items()),
            *((paths, ["GET"], self._fetched(each, public=True)) for paths, each in PUBLIC.items()),
            *((paths, ["GET"], self._fetched(each)) for paths, each in FETCHED.items()),
            ("/slots/{slot}", ["POST"], self._slot_action()),
            *(
                (paths, ["GET", "POST"], _refusal(501, f"This server does not support {what}."))
                for paths, what in NOT_OFFERED.items()
            ),
        ]
        routes = [
            Route(self.prefix + path, self._or_stand_in(endpoint), methods=methods)
            for paths, methods, endpoint in groups
            for path in paths.split()
        ]
        if self._settings["webui"]:
            routes += page_routes(self.prefix)
        if self.prefix:  # The page's links are relative, so its address needs the slash.
            moved = Response(status_code=307, headers={"Location": f"{self.prefix}/"})
            routes.append(Route(self.prefix, moved))
        not_found = _refusal(404, "File Not Found")
        routes.append(Route(self.prefix + "/{anything:path}", self._or_stand_in(not_found)))
        return [*routes, Route("/{anything:path}", not_found)]

    def _or_stand_in(self, endpoint: Endpoint) -> Endpoint:
        async def handle(request: Request, send: Send) -> None:
            chosen = self._extension(self.stand_in) if self.stand_in else endpoint
            await chosen.handle(request, send)

        return Endpoint(handle)

    def _extension(self, app: ASGIApp) -> Endpoint:
        public = [self.prefix + path for paths in PUBLIC for path in paths.split()]

        async def handle(request: Request, send: Send) -> None:
            if request.method != "GET" or request.scope["path"] not in public:
                self._access.check_key(request.headers)
            async with self._bodies.of(request) as body:
                content = bytes(body) if request.method in ("POST", "DELETE") else b"{}"
            await hand_over(app, request, content, self.prefix, send)

        return Endpoint(handle)

    def _enter(self, request: Request, public: bool = False) -> Service:
        if not public:
            self._access.check_key(request.headers)
        if self.service is None:
            raise HttpError(503, "Loading model")
        return self.service

    def _fetched(self, query: Query, public: bool = False) -> Endpoint:
        """These are quick, and a health check should not queue behind long prompts."""

        async def handle(request: Request, send: Send) -> None:
            answer = query(
                self._enter(request, public),
                Fields({**request.query_params, **request.path_params}),
            )
            response = answer if isinstance(answer, Response) else JsonResponse(answer)
            await response(request.scope, request.receive, send)

        return Endpoint(handle)

    def _posted(self, query: Query) -> Endpoint:
        async def handle(request: Request, send: Send) -> None:
            service = self._enter(request)
            async with self._bodies.of(request) as body:
                answer = await self._read(
                    request, service, body, lambda fields: JsonAnswer(query(service, fields))
                )
            body.clear()
            sending = answer.send(request, send, self._workers, self._settings["timeout"])
            await while_connected(request.receive, sending)

        return Endpoint(handle)

    def _slot_action(self) -> Endpoint:
        async def handle(request: Request, send: Send) -> None:
            service = self._enter(request)
            address = Fields({**request.query_params, **request.path_params})
            async with self._bodies.of(request) as body:
                act = partial(slot_files.act, service, address=address)
                answer = await self._read(request, service, body or bytearray(b"{}"), act)
            await JsonResponse(answer)(request.scope, request.receive, send)

        return Endpoint(handle)

    def _generating(self, dialect: Dialect) -> Endpoint:
        async def handle(request: Request, send: Send) -> None:
            service = self._enter(request)
            async with self._bodies.of(request) as body:
                with self._admission(service):
                    task = await self._read(request, service, body, partial(dialect.read, service))
            nbytes = len(body)
            body.clear()

            async def answer() -> None:
                await self._workers.run(partial(service.submit, reply), nbytes)
                await self._send(dialect, reply, request, send)

            with service.reply(task) as reply:
                self._replies.add(reply)
                try:
                    await while_connected(request.receive, answer())
                finally:
                    self._replies.remove(reply)

        return Endpoint(handle)

    @property
    def _admitted(self) -> int:
        """Requests that need the engine, which one that is slow to send or read does not."""
        return self._reading + sum(map(_needs_engine, self._replies.copy()))

    @contextlib.contextmanager
    def _admission(self, service: Service) -> Iterator[None]:
        service.check_health()
        if self._admitted >= service.engine.parallel + self._settings["max_queue"]:
            raise HttpError(503, "The queue is full. Try again, or raise --max-queue.")
        self._reading += 1
        try:
            yield
        finally:
            self._reading -= 1

    async def _read(
        self, request: Request, service: Service, body: bytearray, use: Callable[[Fields], T]
    ) -> T:
        """Parse a body and `use` it, on another thread and for as long as the client stays."""

        def work() -> T:
            engine = service.engine
            fields = read_body(body, EMBEDDED_TOKENS if engine.embedder else engine.context_size)
            stop_if_abandoned()
            return use(fields)

        return await while_connected(request.receive, self._workers.run(work, len(body)))

    async def _send(self, dialect: Dialect, reply: Reply, request: Request, send: Send) -> None:
        if reply.task.stream:
            times = self._settings["sse_ping_interval"], self._settings["timeout"]
            await EventStream(send, request.scope["path"], *times).run(dialect.stream(reply))
            return
        async for _ in reply.steps():
            pass
        answer = await self._workers.run(lambda: JsonAnswer(dialect.whole(reply)))
        await answer.send(request, send, self._workers, self._settings["timeout"])


def _needs_engine(reply: Reply) -> bool:
    return not reply.choices or not all(choice.generation.done for choice in reply.choices)


def _refusal(status: int, message: str) -> Endpoint:
    async def handle(request: Request, send: Send) -> None:
        raise HttpError(status, message)

    return Endpoint(handle)
