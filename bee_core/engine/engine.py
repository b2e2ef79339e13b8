"""The `Engine`: a loaded model, and the requests that run on it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack, overload

import attrs
import numpy as np

from ..contracts.arrays import Floats
from ..contracts.embedding import Embedder, Text
from ..contracts.errors import BeeError, ConfigError, ContextOverflowError, RequestError
from ..contracts.model import Vocabulary
from ..contracts.options import Settings, integer
from ..contracts.replies import ChatTraits, ReplyOptions
from ..contracts.steering import Constraint, Guard, GuardContext, GuardType
from ..contracts.strategy import Budget, Controller
from ..files import expanded
from ..loading.storage import MappedStorage, mapped_files
from ..logs import get_logger
from ..planning.assembly import Assembly
from ..planning.memory_plan import MemoryPlan
from ..plugins import hints, negotiation
from ..plugins.registry import Registry
from .archive import Archive
from .generation import Generation, longest_reply
from .keywords import GenerateOptions, LoadOptions, Path
from .prompt import Prompt
from .prompting import Message, Prompter, PromptLike
from .replies import Replies
from .results import Result, Usage
from .scheduler import Scheduler
from .stream import AsyncStream, Stream
from .target import Slot

log = get_logger("engine")


@attrs.frozen(eq=False)
class _Loaded:
    """What `close` lets go of."""

    scheduler: Scheduler | None  # None for an embedder.
    prompter: Prompter
    replies: Replies
    start_controller: Callable[[], Controller]
    files: list[MappedStorage]


class Engine:
    """Make one with `Engine.load`. Every method may be called from any thread.

    Requests from several threads run in one batch, up to the `parallel` option; the rest queue.
    The engine has no thread of its own: whoever waits for a token runs the steps.
    """

    def __init__(self, settings: Settings, registry: Registry | None = None) -> None:
        """From settings that are already parsed, as a plugin's command receives them."""
        if not isinstance(settings, Mapping):
            raise ConfigError(f"Open a model with Engine.load({settings!r:.80}).")
        registry = registry or Registry.discover()
        assembly = Assembly.load(registry, settings)
        self._free = weakref.finalize(self, assembly.resources.close)
        blueprint = assembly.fitted.blueprint
        model = blueprint.sources.model
        self.settings: Settings = blueprint.settings
        self.vocabulary: Vocabulary = blueprint.sources.vocabulary
        self.metadata: Mapping[str, Any] = model.file.metadata
        self.plan: MemoryPlan = assembly.fitted.plan
        self.device: str = assembly.description
        self.context_size: int = blueprint.limits.context
        self.trained_context: int = model.trained_context
        self.parallel: int = blueprint.limits.slots
        self.vocabulary_size: int = model.vocabulary_size  # The width of a row of logits.
        self.strategies: tuple[str, ...] = tuple(blueprint.strategies)
        self.draft_limit: Budget = blueprint.draft_limit
        self.takes_images: bool = assembly.media is not None
        self.embedder: Embedder | None = None  # For a model that embeds or reranks.
        if model.embedder:
            self.embedder = model.embedder.open(assembly.runner, blueprint.limits, self.vocabulary)

        self._guards = dict(registry.guards)
        self._options = registry.request_options()
        self._lock = _StepLock()
        chat = blueprint.sources.template
        replies = Replies(registry, self.vocabulary, chat)
        self._loaded: _Loaded | None = _Loaded(
            None if self.embedder else Scheduler(assembly),
            Prompter(self.vocabulary, model.embedding.rows, chat, assembly.media, replies.fit),
            replies,
            negotiation.choose_controller(registry, settings).open(self.settings),
            mapped_files(part.program for part in blueprint.parts),
        )

    @overload
    @classmethod
    def load(
        cls,
        model: Path | None = None,
        *,
        plugins: Iterable[object] = (),
        **options: Unpack[LoadOptions],
    ) -> Self: ...
    @overload
    @classmethod
    def load(cls, model: Path | None = None, **options: Any) -> Self: ...
    @classmethod
    def load(
        cls,
        model: Path | None = None,
        *,
        plugins: Iterable[object] = (),
        **options: Any,
    ) -> Self:
        """Load a GGUF file, or `hf_repo`. Options are the long flags, with underscores.

        `plugins` are modules or objects with hooks, used beside the installed plugins.
        """
        registry = Registry.discover(plugins)
        for notice in registry.skipped():
            log.warning(notice)
        return cls(registry.settings(model=model, **options), registry)

    def tokenize(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        return self.vocabulary.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return self.vocabulary.decode(tokens, special=special)

    @property
    def chat_template(self) -> str:
        return self._open().prompter.template().source

    @property
    def chat_traits(self) -> ChatTraits | None:
        """The template's reply format and what it can show. None without a chat handler."""
        handler = self._open().replies.handler
        return handler.traits if handler else None

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **options: Any,
    ) -> str:
        """A conversation as the text that the model reads."""
        chat = _chat_arguments(tools, tool_choice, add_generation_prompt, continue_final_message)
        return self._open().prompter.render(messages, self._resolve(options), **chat)

    def prepare(
        self,
        prompt: PromptLike,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **options: Any,
    ) -> Prompt:
        """Render and tokenize a prompt ahead of `submit`. Its length is its number of tokens."""
        chat = _chat_arguments(tools, tool_choice, add_generation_prompt, continue_final_message)
        return self._open().prompter.prompt(prompt, self._resolve(options), **chat)

    def logits(self, prompt: PromptLike, *, first: int = 0) -> Floats:
        """Float32 [tokens, vocabulary]: what follows each token, through the chosen cache.

        The rows before `first` are left out, which saves their memory and some of their time.
        """
        rows = self.prepare(prompt)
        if len(rows) > self.context_size:
            raise ContextOverflowError(len(rows), self.context_size)
        count = max(0, len(rows) - _count("first", first))
        logits = np.empty((count, self.vocabulary_size), np.float32)
        settings, controller = (
            self._resolve({"cache_prompt": False}),
            self._open().start_controller(),
        )
        generation = Generation(
            rows, settings, 0, self.vocabulary, self.vocabulary_size, controller, scores=logits
        )
        with contextlib.closing(Stream(self._queue(generation), self._wait_for)) as stream:
            if stream.result.stop_type == "cancelled":
                raise _closed()
        return logits

    @overload
    def generate(self, prompt: PromptLike, **options: Unpack[GenerateOptions]) -> Result: ...
    @overload
    def generate(self, prompt: PromptLike, **options: Any) -> Result: ...
    def generate(self, prompt: PromptLike, **options: Any) -> Result:
        """A whole reply to text, token ids or chat messages. Options are those of `submit`."""
        with contextlib.closing(self.stream(prompt, **options)) as stream:
            return stream.result

    @overload
    def stream(self, prompt: PromptLike, **options: Unpack[GenerateOptions]) -> Stream: ...
    @overload
    def stream(self, prompt: PromptLike, **options: Any) -> Stream: ...
    def stream(self, prompt: PromptLike, **options: Any) -> Stream:
        """The same, a piece at a time. Leaving the loop early cancels the request."""
        return Stream(self.submit(prompt, **options), self._wait_for)

    @overload
    async def agenerate(self, prompt: PromptLike, **options: Unpack[GenerateOptions]) -> Result: ...
    @overload
    async def agenerate(self, prompt: PromptLike, **options: Any) -> Result: ...
    async def agenerate(self, prompt: PromptLike, **options: Any) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        stream = self.astream(prompt, **options)
        async for _ in stream:
            pass
        return stream.result

    @overload
    def astream(self, prompt: PromptLike, **options: Unpack[GenerateOptions]) -> AsyncStream: ...
    @overload
    def astream(self, prompt: PromptLike, **options: Any) -> AsyncStream: ...
    def astream(self, prompt: PromptLike, **options: Any) -> AsyncStream:
        """`stream` for asyncio. The request is submitted when its first piece is awaited."""
        return AsyncStream(lambda: self.submit(prompt, **options), self._step_unless)

    def submit(
        self,
        prompt: PromptLike,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        json_schema: Mapping[str, Any] | None = None,
        strict: bool = False,
        grammar: str | None = None,
        split_reasoning: bool = True,
        constraint: Constraint | None = None,
        guards: Mapping[str, Guard | GuardType] | None = None,
        top_logprobs: int | None = None,
        max_branches: int | None = None,
        listener: Callable[[Generation], None] | None = None,
        slot: int | None = None,
        **options: Any,
    ) -> Generation:
        """Check a request and queue it, without waiting. It advances when `step` is called.

        `options` override the engine's per-request options, sampling above all. `listener` is
        called on the stepping thread after each step that touches the request. With `slot`, the
        request waits for that slot, so that `save_slot` finds it there.
        """
        self._scheduler()  # An embedder is refused before its prompt is rendered.
        loaded, settings = self._open(), self._resolve(options)
        wanted = ReplyOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            json_schema=json_schema,
            strict=strict,
            grammar=grammar,
        )
        if constraint and (json_schema is not None or grammar or tool_choice):
            raise RequestError("'constraint' replaces the grammar. Leave out one of the two.")
        rows = loaded.prompter.prompt(prompt, settings, tools=tools, tool_choice=tool_choice)
        max_tokens = longest_reply(rows, settings, self.context_size)
        parser, steering = loaded.replies.start(rows, settings, wanted, split_reasoning)
        tokens = tuple(rows.tokens.tolist())
        context = GuardContext(settings, self.vocabulary, tokens, max_tokens, thinking=parser)
        watchers = {**self._guards, "answer": steering.guard, **(guards or {})}
        started = {
            name: each.start(context) if isinstance(each, GuardType) else each
            for name, each in watchers.items()
        }
        depth, branches = self.draft_limit
        if max_branches is not None:
            branches = min(branches, _count("max_branches", max_branches))
        generation = Generation(
            rows,
            settings,
            max_tokens,
            self.vocabulary,
            self.vocabulary_size,
            loaded.start_controller(),
            draft_limit=Budget(min(depth, settings["spec_draft_n_max"]), branches),
            parser=parser,
            guards={name: each for name, each in started.items() if each},
            constraint=constraint or steering.constraint,
            top_logprobs=None if top_logprobs is None else _count("top_logprobs", top_logprobs),
            listener=listener,
            pinned_slot=None if slot is None else self._slot_number(slot),
        )
        return self._queue(generation)

    def embed(
        self, texts: Sequence[Text], *, normalize: bool = True, truncate: bool = False
    ) -> Floats:
        """Float32 [texts, width], pooled as the file says; without pooling, a row for each token.

        Each has length 1 if `normalize`. A text that is too long is refused, unless `truncate`.
        """
        with self._lock.take():
            return self._embedder_for(texts).embed(texts, truncate, normalize)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> Floats:
        """Float32 [documents], in their order: the higher, the better it answers the query."""
        with self._lock.take():
            return self._embedder_for(documents).rerank(query, documents, truncate)

    def step(self) -> bool:
        """Advance every submitted request by a step, and say whether any is left."""
        with self._lock.take():
            if (scheduler := self._open().scheduler) is None:
                return False
            scheduler.step()
            return scheduler.busy

    def usage(self) -> Usage:
        return Usage(0, 0, 0, 0, 0, 0) if self.embedder else self._scheduler().usage()

    def save_slot(self, slot: int, path: Path) -> int:
        """Write the sequence that a slot last held to a file. Returns its number of tokens.

        This and the next two wait until the slot is idle, and other requests wait for them.
        """
        with self._idle_slot(slot) as (scheduler, idle):
            return _archive(scheduler).save_slot(idle, expanded(path))

    def restore_slot(self, slot: int, path: Path) -> int:
        """Read such a file, so that a prompt which continues it needs no new prefill."""
        with self._idle_slot(slot) as (scheduler, idle):
            return _archive(scheduler).restore_slot(idle, expanded(path))

    def erase_slot(self, slot: int) -> int:
        """Drop a slot's sequence and its checkpoints from memory."""
        with self._idle_slot(slot) as (scheduler, idle):
            return scheduler.cache.erase(idle)

    def check_files(self) -> None:
        """Raise ModelError if a mapped file has been overwritten, as every request then does."""
        for file in self._open().files:
            file.check()

    def close(self) -> None:
        """Cancel what is running, and free the model's memory and threads now."""
        with self._lock.take():
            if self._loaded and self._loaded.scheduler:
                self._loaded.scheduler.close()
            self._loaded = None
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _queue(self, generation: Generation) -> Generation:
        scheduler = self._scheduler()
        scheduler.requests.append(generation)
        if scheduler.closed:  # By another thread, since this call began.
            raise _closed()
        return generation

    def _slot_number(self, number: int) -> int:
        if number not in range(self.parallel):
            raise RequestError(f"There is no slot {number!r:.40}. Use 0 to {self.parallel - 1}.")
        return int(number)

    @contextlib.contextmanager
    def _idle_slot(self, number: int) -> Iterator[tuple[Scheduler, Slot]]:
        number = self._slot_number(number)
        while True:
            with self._lock.take():
                scheduler = self._scheduler()
                if slot := scheduler.idle_slot(number):
                    yield scheduler, slot
                    return
                scheduler.step()

    def _wait_for(self, generation: Generation) -> None:
        """Step, or let another thread step, until the generation has a piece or is done."""

        def ready() -> bool:
            return bool(generation.pieces) or generation.done

        while not ready():
            self._step_unless(ready)

    def _step_unless(self, ready: Callable[[], bool]) -> None:
        with self._lock.take(unless=ready) as mine:
            if mine:
                self._scheduler().step()

    def _resolve(self, options: Mapping[str, Any]) -> Settings:
        return self._options.resolve(options, self.settings)

    def _scheduler(self) -> Scheduler:
        if (scheduler := self._open().scheduler) is None:
            raise RequestError("This model only embeds or reranks. Use a chat model for replies.")
        return scheduler

    def _embedder_for(self, texts: object) -> Embedder:
        self.check_files()
        if self.embedder is None:
            raise RequestError(
                "This model writes replies. Use one made for embedding or reranking, or load it "
                "with pooling='last' or 'mean'. Both need bee-embeddings."
            )
        if isinstance(texts, str):
            raise RequestError("Expected a list of texts, not one string. Put it in a list.")
        return self.embedder

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise _closed()
        return self._loaded


class _StepLock:
    """A lock whose waiters may give up as soon as another thread has done their work."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._queued = 0  # Threads that need the lock themselves.

    @contextlib.contextmanager
    def take(self, unless: Callable[[], bool] | None = None) -> Iterator[bool]:
        """Yield True with the lock, or False without it once `unless` holds.

        Without `unless`, the caller goes ahead of threads that only wait for tokens.
        """
        me = threading.get_ident()
        if self._holder == me:
            raise RuntimeError("A listener or a plugin may not step or close its own engine.")
        try:
            with self._changed:
                if unless is None:
                    self._queued += 1
                    try:
                        self._changed.wait_for(lambda: self._holder is None)
                    finally:
                        self._queued -= 1
                else:
                    self._changed.wait_for(lambda: unless() or not (self._holder or self._queued))
                if unless is None or not unless():
                    self._holder = me
            yield self._holder == me
        finally:
            with self._changed:
                if self._holder == me:
                    self._holder = None
                self._changed.notify_all()


def _chat_arguments(
    tools: object, tool_choice: object, add_generation_prompt: bool, continues: bool
) -> dict[str, Any]:
    return {
        "tools": tools,
        "tool_choice": tool_choice,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continues,
    }


def _archive(scheduler: Scheduler) -> Archive:
    if scheduler.archive is None:
        advice = hints.way_out("cache-disk", ())
        raise RequestError(
            f"Saving slots needs a prompt store, and a backend that suits it. {advice}"
        )
    return scheduler.archive


def _closed() -> BeeError:
    return BeeError("This engine is closed. Make another with Engine.load.")


def _count(name: str, value: object) -> int:
    try:
        return int(integer(0)(value))
    except ValueError as fault:
        raise RequestError(f"{name} got {value!r:.60}: {fault}.") from None
