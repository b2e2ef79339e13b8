"""A reply on its way from the engine's thread to a client."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import attrs

from bee_core import Engine, Generation, Piece, Result
from bee_core.contracts.replies import DeltaKind

from . import reply_limits
from .fields import Json, new_id
from .task import Task

# Each waking of the event loop takes the interpreter from the engine, so tokens that come faster
# than anyone can read them travel together.
STREAM_SECONDS, WHOLE_SECONDS = 0.06, 1.0


@attrs.define(eq=False)
class Block:
    """One part of a completion: a thought, some text or a call."""

    kind: DeltaKind
    index: int  # Among the completion's blocks.
    name: str = ""  # Of the tool that is called.
    id: str = attrs.field(factory=lambda: new_id(""))
    parts: list[str] = attrs.field(factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.parts)


@attrs.frozen
class BlockDelta:
    block: Block
    text: str
    opens: bool  # This is the block's first, so the block before it is finished.


class Choice:
    """One of a request's completions."""

    def __init__(self, index: int, generation: Generation, task: Task) -> None:
        self.index = index
        self.generation = generation
        self.pieces: list[Piece] = []
        self.all_blocks: list[Block] = []
        self._task = task

    def add(self, piece: Piece) -> list[BlockDelta]:
        self.pieces.append(piece)
        blocks, news = self.all_blocks, []
        for delta in piece.deltas:
            if delta.opens:
                blocks.append(Block(delta.kind, len(blocks), delta.name))
            blocks[-1].parts.append(delta.text)
            news.append(BlockDelta(blocks[-1], delta.text, delta.opens))
        return news

    @property
    def result(self) -> Result:
        assert self.generation.result is not None
        return self.generation.result

    def blocks(self, kind: DeltaKind) -> list[Block]:
        return [block for block in self.all_blocks if block.kind == kind]

    def text(self, kind: DeltaKind) -> str:
        return "".join(block.text for block in self.blocks(kind))

    @property
    def token_counts(self) -> Mapping[str, int]:
        """`reasoning_tokens` and `visible_tokens`."""
        return self.result.reports[reply_limits.NAME]

    @property
    def notices(self) -> Json:
        """Any `warnings`, and the report of each guard that stepped in, under the guard's name."""
        reports, warnings = self.result.reports, self._task.warnings + self.result.warnings
        fields = {name: dict(report) for name, report in reports.items() if report.get("triggered")}
        return fields | ({"warnings": warnings} if warnings else {})


@attrs.frozen
class Step:
    """News of a choice: a token, its end, or else progress through its prompt."""

    choice: Choice
    piece: Piece | None = None
    deltas: list[BlockDelta] = attrs.field(factory=list)
    first: bool = False
    last: bool = False
    evaluated: int = 0  # Tokens of the prompt, for progress.


class Notifier:
    """Wakes the event loop for one reply.

    The engine holds this and not the reply, so a finished reply is freed without a collection.
    """

    def __init__(self, task: Task) -> None:
        self._progress = task.progress
        self._pause = STREAM_SECONDS if task.stream else WHOLE_SECONDS
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self._quiet_until = 0.0

    def notify(self, generation: Generation) -> None:
        """Called on the engine's thread, after each step."""
        now = time.monotonic()
        has_news = generation.pieces or self._progress
        if generation.done or (has_news and now >= self._quiet_until):
            self._quiet_until = now + self._pause
            with contextlib.suppress(RuntimeError):  # The loop has closed: the server is leaving.
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()


class Reply:
    """Belongs to the event loop, once a worker thread has added its choices."""

    def __init__(self, task: Task, engine: Engine, model: str) -> None:
        self.task = task
        self.engine = engine
        self.model = model
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.notifier = Notifier(task)
        self.cancelled = False
        self.error: Exception | None = None  # To be told in the stream.
        self._progress: dict[Choice, int] = {}

    def cancel(self) -> None:
        self.cancelled = True
        for choice in self.choices:
            choice.generation.cancel()

    async def steps(self) -> AsyncIterator[Step]:
        if self.error:
            raise self.error
        running = list(self.choices)
        while running:
            await self.notifier.wait()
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
            if choice not in self._progress:  # As in llama-server, the first shows the cache alone.
                yield Step(choice)
            self._progress[choice] = evaluated
            yield Step(choice, evaluated=evaluated)
        while generation.pieces:
            piece = generation.pieces.popleft()
            yield Step(choice, piece, choice.add(piece), len(choice.pieces) == 1)
        if done and generation.error is not None:
            raise generation.error
        if done:
            yield Step(choice, first=not choice.pieces, last=True)
