"""The routes, and the path that every request takes through them."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping

import attrs
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bee_core.contracts.options import Settings
from bee_core.contracts.serving import ServerExtension

from .api import Dialect, anthropic, chat, completions, native, responses, status
from .chat_page import page_routes
from .extensions import hand_over, with_prefix
from .fields import Fields
from .service import Service
from .web.access import Access
from .web.body import JsonResponse, error_response, parse_body, receive_body
from .web.errors import HttpError
from .web.events import EventStream, while_connected

Query = Callable[[Service, Fields], object]

GENERATING: Mapping[str, Dialect] = {
    "/v1/chat/completions /chat/completions": chat,
    "/v1/completions": completions,
    "/v1/responses /responses": responses,
    "/v1/messages": anthropic,
    "/completion /completions": native,
}
POSTED: Mapping[str, Query] = {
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
    "/slots": status.slots,
    "/metrics": status.metrics,
}
NOT_OFFERED = {
    "/embedding /embeddings /v1/embeddings": "embeddings",
    "/rerank /reranking /v1/rerank /v1/reranking": "reranking",
    "/audio/transcriptions /v1/audio/transcriptions": "audio",
    "/infill": "infill",
    "/lora-adapters": "LoRA adapters",
    "/props": "changing its properties",
    "/slots/{slot}": "saving, restoring or erasing slots",
    "/models/load /models/unload": "changing its model",
}


@attrs.frozen
class _Endpoint:
    """Turns whatever goes wrong into an error response."""

    handle: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self.handle(Request(scope, receive), noting)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # Only a shutdown that has waited long enough does this.
            if not started:
                error = HttpError(503, "The server is shutting down.")
                await error_response(error, scope["path"])(scope, receive, send)
        except Exception as fault:
            await error_response(HttpError.of(fault), scope["path"])(scope, receive, send)
            # Its frames hold the body and the prompt, in a cycle that would linger.
            traceback.clear_frames(fault.__traceback__)


class App:
    """It answers 503 until it is given its `service`, or a `stand_in` for one."""

    def __init__(self, settings: Settings, access: Access) -> None:
        self.service: Service | None = None
        self.stand_in: ASGIApp | None = None
        self.prefix = f"/{settings['api_prefix'].strip('/')}".rstrip("/")
        self._settings = settings
        self._access = access
        self._admitted = 0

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
        groups: list[tuple[str, list[str], _Endpoint]] = [
            *((paths, ["POST"], self._generating(each)) for paths, each in GENERATING.items()),
            *((paths, ["POST"], self._query(each)) for paths, each in POSTED.items()),
            *((paths, ["GET"], self._query(each, public=True)) for paths, each in PUBLIC.items()),
            *((paths, ["GET"], self._query(each)) for paths, each in FETCHED.items()),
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

    def _or_stand_in(self, endpoint: _Endpoint) -> _Endpoint:
        async def handle(request: Request, send: Send) -> None:
            chosen = self._extension(self.stand_in) if self.stand_in else endpoint
            await chosen.handle(request, send)

        return _Endpoint(handle)

    def _extension(self, app: ASGIApp) -> _Endpoint:
        public = [self.prefix + path for paths in PUBLIC for path in paths.split()]

        async def handle(request: Request, send: Send) -> None:
            if request.method != "GET" or request.scope["path"] not in public:
                self._access.check_key(request.headers)
            await hand_over(app, request, await self._body(request), self.prefix, send)

        return _Endpoint(handle)

    def _enter(self, request: Request, public: bool = False) -> Service:
        if not public:
            self._access.check_key(request.headers)
        if self.service is None:
            raise HttpError(503, "Loading model")
        return self.service

    async def _body(self, request: Request) -> bytes:
        if request.method not in ("POST", "DELETE"):
            return b"{}"
        return await receive_body(
            request, self._settings["max_body_mib"], self._settings["timeout"]
        )

    def _query(self, query: Query, public: bool = False) -> _Endpoint:
        async def handle(request: Request, send: Send) -> None:
            service, body = self._enter(request, public), await self._body(request)
            if request.method == "POST":
                answer = await asyncio.to_thread(lambda: query(service, parse_body(body)))
            else:  # Quick, and a health check should not queue behind long prompts.
                answer = query(service, Fields(dict(request.query_params)))
            response = answer if isinstance(answer, Response) else JsonResponse(answer)
            await response(request.scope, request.receive, send)

        return _Endpoint(handle)

    def _generating(self, dialect: Dialect) -> _Endpoint:
        async def handle(request: Request, send: Send) -> None:
            service = self._enter(request)
            if self._admitted >= service.engine.parallel + self._settings["max_queue"]:
                raise HttpError(503, "The queue is full. Try again, or raise --max-queue.")
            self._admitted += 1
            try:
                work = self._generate(service, dialect, await self._body(request), request, send)
                await while_connected(request.receive, work)
            finally:
                self._admitted -= 1

        return _Endpoint(handle)

    async def _generate(
        self, service: Service, dialect: Dialect, body: bytes, request: Request, send: Send
    ) -> None:
        task = await asyncio.to_thread(lambda: dialect.read(service, parse_body(body)))
        with service.reply(task) as reply:
            await asyncio.to_thread(service.submit, reply)
            if task.stream:
                times = self._settings["sse_ping_interval"], self._settings["timeout"]
                await EventStream(send, request.scope["path"], *times).run(dialect.stream(reply))
                return
            async for _ in reply.steps():
                pass
        await JsonResponse(dialect.whole(reply))(request.scope, request.receive, send)


def _refusal(status: int, message: str) -> _Endpoint:
    async def handle(request: Request, send: Send) -> None:
        raise HttpError(status, message)

    return _Endpoint(handle)
