"""A reply on its way from the engine's thread to a client."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import attrs

from bee_core import Engine, Generation, Piece, Result

from .fields import Json
from .reading.blocks import Block, Delta, Kind
from .reading.parser import Layout, ReplyParser
from .steering import pacer
from .task import Task

# Each waking of the event loop takes the interpreter from the engine, so tokens that come faster
# than anyone can read them travel together.
STREAM_SECONDS, WHOLE_SECONDS = 0.06, 1.0


class Choice:
    """One of a request's completions."""

    def __init__(self, index: int, generation: Generation, layout: Layout) -> None:
        self.index = index
        self.generation = generation
        self.pieces: list[Piece] = []
        self.parser = ReplyParser(layout)

    @property
    def result(self) -> Result:
        assert self.generation.result is not None
        return self.generation.result

    def blocks(self, kind: Kind) -> list[Block]:
        return [block for block in self.parser.blocks if block.kind == kind]

    def text(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks(kind))

    @property
    def token_counts(self) -> Mapping[str, int]:
        """`reasoning_tokens` and `visible_tokens`."""
        return self.result.reports[pacer.NAME]

    @property
    def guard_fields(self) -> Json:
        """The report of each guard that stepped in, under the guard's name."""
        reports = self.result.reports
        return {name: dict(report) for name, report in reports.items() if report.get("triggered")}


@attrs.frozen
class Step:
    """News of a choice: a token, its end, or else progress through its prompt."""

    choice: Choice
    piece: Piece | None = None
    deltas: list[Delta] = attrs.field(factory=list)
    first: bool = False
    last: bool = False


class Bell:
    """Wakes the event loop for one reply.

    The engine holds this and not the reply, so a finished reply is freed without a collection.
    """

    def __init__(self, task: Task) -> None:
        self._progress = task.progress
        self._pause = STREAM_SECONDS if task.stream else WHOLE_SECONDS
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()
        self._quiet_until = 0.0

    def ring(self, generation: Generation) -> None:
        """Called on the engine's thread, after each step."""
        now = time.monotonic()
        has_news = generation.pieces or self._progress
        if generation.done or (has_news and now >= self._quiet_until):
            self._quiet_until = now + self._pause
            with contextlib.suppress(RuntimeError):  # The loop has closed: the server is leaving.
                self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self) -> None:
        await self._rung.wait()
        self._rung.clear()


class Reply:
    """Belongs to the event loop."""

    def __init__(self, task: Task, engine: Engine, model: str) -> None:
        self.task = task
        self.engine = engine
        self.model = model
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.bell = Bell(task)
        self._progress: dict[Choice, int] = {}

    def cancel(self) -> None:
        for choice in self.choices:
            choice.generation.cancel()

    async def steps(self) -> AsyncIterator[Step]:
        running = list(self.choices)
        while running:
            await self.bell.wait()
            for choice in list(running):
                for step in self._collect(choice):
                    yield step
                    if step.last:
                        running.remove(choice)

    def total(self, counter: str) -> int:
        """A counter over all choices. A prompt that several share is counted once."""
        every = 1 if counter == "predicted" else self.task.choices
        return sum(getattr(choice.generation.counters, counter) for choice in self.choices[::every])

    def token_counts(self) -> dict[str, Any]:
        names = self.choices[0].token_counts
        return {name: sum(choice.token_counts[name] for choice in self.choices) for name in names}

    def _collect(self, choice: Choice) -> Iterator[Step]:
        generation = choice.generation
        done = generation.done  # Read first: every piece is there by then.
        evaluated = generation.counters.evaluated
        if self.task.progress and not choice.pieces and evaluated > self._progress.get(choice, 0):
            self._progress[choice] = evaluated
            yield Step(choice)
        while generation.pieces:
            choice.pieces.append(piece := generation.pieces.popleft())
            yield Step(choice, piece, choice.parser.feed(piece.text), len(choice.pieces) == 1)
        if done and generation.error is not None:
            raise generation.error
        if done:
            yield Step(choice, None, choice.parser.feed("", last=True), not choice.pieces, True)
