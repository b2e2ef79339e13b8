"""Which models are loaded: they come one at a time, and the least recently used leaves first."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import attrs
import httpx

from bee_core import BeeError
from bee_core.contracts.options import Settings
from bee_core.logs import get_logger

from .budget import Budget, Share
from .catalog import Entry
from .processes import ModelServer

log = get_logger("router")

# What a sleeping model still answers, from memory.
STATUS_PATHS = ("/props", "/models", "/metrics")


@attrs.define(eq=False)
class Model:
    entry: Entry
    state: str = "unloaded"  # Or loading, loaded, sleeping, downloading.
    run: Run | None = None  # The one that takes new requests.
    failure: BeeError | None = None
    answers: dict[str, httpx.Response] = attrs.field(factory=dict)  # By path.


@attrs.define(eq=False)
class Run:
    """One stay of a model in memory, from the request that calls for it to its process's end."""

    model: Model
    keep_seconds: float  # Once idle. Negative is for ever.
    task: asyncio.Task[None] = attrs.field(init=False)
    share: Share = attrs.field(init=False)
    server: ModelServer | None = None
    failure: BeeError | None = None
    requests: int = 0  # Waiting for it, or being answered.
    last_used: float = attrs.field(factory=time.time)
    settled: asyncio.Event = attrs.field(factory=asyncio.Event)  # It has loaded, or never will.
    changed: asyncio.Event = attrs.field(factory=asyncio.Event)  # Its task should look again.

    @property
    def retired(self) -> bool:
        return self.model.run is not self

    @property
    def expires(self) -> float | None:
        return None if self.keep_seconds < 0 else self.last_used + self.keep_seconds


class Pool:
    def __init__(self, settings: Settings, sockets: Path, notify: Callable[[Model], None]) -> None:
        self._most = settings["models_max"]
        self._keep_seconds = settings["sleep_idle_seconds"] or -1
        self._budget = Budget(settings["models_memory_margin"] << 20)
        self._sockets = (sockets / f"{number}.sock" for number in itertools.count())
        self._notify = notify
        self._loading = asyncio.Lock()  # First come, first served.
        self._runs: set[Run] = set()
        self._resident: set[Run] = set()

    def load(self, model: Model) -> Run:
        if model.run is None:
            model.run = run = Run(model, self._keep_seconds)
            model.failure = None
            self._set(model, "loading")
            self._runs.add(run)
            run.task = asyncio.create_task(self._live(run))
            run.task.add_done_callback(lambda task: self._forget(run))
        return model.run

    @contextlib.asynccontextmanager
    async def use(
        self, model: Model, keep_seconds: float | None = None
    ) -> AsyncIterator[ModelServer]:
        """The model's server, loaded if need be, and safe from eviction until the block ends."""
        run = self.load(model)
        run.requests += 1
        if keep_seconds is not None:
            run.keep_seconds = keep_seconds
        try:
            await run.settled.wait()
            if run.server is None:
                reason = run.failure or "It was unloaded meanwhile."
                raise BeeError(f"{model.entry.name} did not load. {reason}")
            yield run.server
        finally:
            run.requests -= 1
            run.last_used = time.time()
            run.changed.set()

    async def unload(self, model: Model) -> None:
        """Replies in hand get the model's `stop-timeout` to finish."""
        run, model.run = model.run, None
        self._set(model, "unloaded")
        if run:
            run.changed.set()
            if run.server:
                await asyncio.wait([run.task], timeout=model.entry.preset.stop_timeout)
            await self._end([run])

    async def close(self) -> None:
        await self._end(list(self._runs))

    async def _end(self, runs: list[Run]) -> None:
        for run in runs:
            if not run.task.cancelling():
                run.task.cancel()
        if runs:
            await asyncio.wait([run.task for run in runs])

    async def _live(self, run: Run) -> None:
        entry = run.model.entry
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with self._loading:
                    run.share = await self._make_room(entry)
                    self._resident.add(run)
                    words, socket = [*entry.words, *run.share.words], next(self._sockets)
                    starting = ModelServer.running(
                        entry.name, words, socket, entry.preset.stop_timeout
                    )
                    server = await stack.enter_async_context(starting)
                await self._serve(run, server)
        except BeeError as fault:
            log.error(f"{entry.name} failed. {fault}")
            run.failure = run.model.failure = fault

    async def _serve(self, run: Run, server: ModelServer) -> None:
        await self._remember(run.model, server)
        run.server, run.last_used = server, time.time()
        run.settled.set()
        if not run.retired:
            self._set(run.model, "loaded")
        crash = asyncio.create_task(server.failure())
        crash.add_done_callback(lambda task: run.changed.set())
        try:
            while not crash.done():
                run.changed.clear()
                left = None if run.requests or not run.expires else run.expires - time.time()
                if run.retired and not run.requests:
                    return
                if left is not None and left <= 0:
                    self._retire(run, "sleeping")
                    await self._remember(run.model, server)
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await run.changed.wait()
            run.model.failure = crash.result()
            self._retire(run, "unloaded")
            raise crash.result()
        finally:
            crash.cancel()

    async def _remember(self, model: Model, server: ModelServer) -> None:
        with contextlib.suppress(httpx.TransportError):  # A crash is noticed elsewhere.
            model.answers = {path: await server.client.get(path) for path in STATUS_PATHS}

    async def _make_room(self, entry: Entry) -> Share:
        while True:
            others = sorted(self._resident, key=_worth_keeping)
            share = await self._budget.share(entry, [run.share for run in others])
            if share and not 0 < self._most <= len(others):
                return share
            if not others[0].retired:
                log.info(f"Unloading {others[0].model.entry.name} to make room for {entry.name}.")
            self._retire(others[0], "unloaded")
            await asyncio.wait([others[0].task])

    def _retire(self, run: Run, state: str) -> None:
        """It finishes the requests that it has. Later ones wait for a new run."""
        if not run.retired:
            run.model.run = None
            self._set(run.model, state)
        run.changed.set()

    def _forget(self, run: Run) -> None:
        self._retire(run, "unloaded")
        self._resident.discard(run)
        self._runs.discard(run)
        run.server = None
        run.settled.set()

    def _set(self, model: Model, state: str) -> None:
        model.state = state
        self._notify(model)


def _worth_keeping(run: Run) -> tuple[bool, bool, float]:
    return not run.retired, run.requests > 0, run.last_used
