"""The `Engine`: a loaded model, and the requests that run on it."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from ..contracts.arrays import Floats
from ..contracts.errors import BeeError, ContextOverflowError, RequestError
from ..contracts.model import Vocabulary
from ..contracts.options import Settings, integer
from ..contracts.steering import Constraint, Guard, GuardContext
from ..contracts.strategy import Budget, Controller
from ..logs import get_logger
from ..planning.assembly import Assembly
from ..planning.memory_plan import MemoryPlan
from ..plugins import negotiation
from ..plugins.registry import Registry
from .drafting import Drafting
from .generation import Generation, Request
from .prompt import Prompt
from .prompt_cache import PromptCache
from .prompting import Message, Prompter, PromptLike
from .results import Result, Usage
from .scheduler import Scheduler
from .slots import Slots
from .stream import Stream
from .target import Target
from .turns import Turns

log = get_logger("engine")


@attrs.frozen(eq=False)
class _Loaded:
    """What `close` lets go of."""

    target: Target
    scheduler: Scheduler
    slots: Slots
    prompter: Prompter
    start_controller: Callable[[], Controller]


class Engine:
    """Make one with `Engine.load`. Every method may be called from any thread.

    Requests from several threads run in one batch, up to the `parallel` option; the rest queue.
    The engine has no thread of its own: whoever waits for a token runs the steps.
    """

    def __init__(self, settings: Settings, registry: Registry | None = None) -> None:
        """From settings that are already parsed, as a plugin's command receives them."""
        registry = registry or Registry.discover()
        assembly = Assembly.load(registry, settings)
        self._free = weakref.finalize(self, assembly.resources.close)
        blueprint = assembly.fitted.blueprint
        model = blueprint.sources.model
        target = Target(blueprint.program, assembly.runner)
        drafting = Drafting(
            blueprint.strategies, assembly.strategies, model.vocabulary_size, assembly.runners
        )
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

        self._guards = list(registry.guards.values())
        self._options = registry.request_options()
        self._page_bytes = blueprint.program.page_bytes()
        self._turns = Turns()
        slots = Slots(target, PromptCache(target, drafting, self.plan.checkpoint_count))
        ends = self.vocabulary.end_tokens
        self._loaded: _Loaded | None = _Loaded(
            target,
            Scheduler(target, drafting, slots, ends, blueprint.exact_prefill),
            slots,
            Prompter(
                self.vocabulary, model.embedding.rows, blueprint.sources.template, assembly.media
            ),
            negotiation.choose_controller(registry, settings).open(self.settings),
        )

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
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

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **options: Any,
    ) -> str:
        """A conversation as the text that the model reads."""
        chat = {"tools": tools, "add_generation_prompt": add_generation_prompt}
        return self._open().prompter.render(messages, self._resolve(options), **chat)

    def prepare(
        self,
        prompt: PromptLike,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **options: Any,
    ) -> Prompt:
        """Render and tokenize a prompt ahead of `submit`. Its length is its number of tokens."""
        chat = {"tools": tools, "add_generation_prompt": add_generation_prompt}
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
        with self._turns.take():
            self._open().scheduler.score(rows, logits)
        return logits

    def generate(self, prompt: PromptLike, **options: Any) -> Result:
        """A whole reply to text, token ids or chat messages. Options are those of `submit`."""
        with contextlib.closing(self.stream(prompt, **options)) as stream:
            return stream.result

    def stream(self, prompt: PromptLike, **options: Any) -> Stream:
        """The same, a piece at a time. Leaving the loop early cancels the request."""
        return Stream(self.submit(prompt, **options), self._wait_for)

    def submit(
        self,
        prompt: PromptLike,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        constraint: Constraint | None = None,
        guards: Mapping[str, Guard] | None = None,
        top_logprobs: int | None = None,
        max_branches: int | None = None,
        listener: Callable[[Generation], None] | None = None,
        **options: Any,
    ) -> Generation:
        """Check a request and queue it, without waiting. It advances when `step` is called.

        `options` override the engine's per-request options, sampling above all. `listener` is
        called on the stepping thread after each step that touches the request.
        """
        loaded, settings = self._open(), self._resolve(options)
        rows = loaded.prompter.prompt(prompt, settings, tools=tools)
        max_tokens = Request.room(rows, settings, self.context_size)
        context = GuardContext(settings, self.vocabulary, tuple(rows.tokens.tolist()), max_tokens)
        started = {kind.name: kind.start(context) for kind in self._guards}
        depth, branches = self.draft_limit
        if max_branches is not None:
            branches = min(branches, _count("max_branches", max_branches))
        request = Request(
            prompt=rows,
            settings=settings,
            max_tokens=max_tokens,
            draft_limit=Budget(min(depth, settings["spec_draft_n_max"]), branches),
            controller=loaded.start_controller(),
            guards={name: each for name, each in {**started, **(guards or {})}.items() if each},
            constraint=constraint,
            top_logprobs=None if top_logprobs is None else _count("top_logprobs", top_logprobs),
            listener=listener,
        )
        generation = Generation(request, self.vocabulary, self.vocabulary_size)
        loaded.scheduler.waiting.append(generation)
        if loaded.scheduler.closed:  # By another thread, since this call began.
            raise _closed()
        return generation

    def step(self) -> bool:
        """Advance every submitted request by a step, and say whether any is left."""
        with self._turns.take():
            scheduler = self._open().scheduler
            scheduler.step()
            return scheduler.busy

    def usage(self) -> Usage:
        loaded = self._open()
        target, jobs = loaded.target, list(loaded.scheduler.jobs)
        capacity = self.plan.kv_cache.total
        window = (capacity - target.pool.capacity * self._page_bytes) // self.parallel
        pages = target.pool.capacity - target.pool.free
        return Usage(
            running=len(jobs),
            waiting=len(loaded.scheduler.waiting),
            context_tokens=sum(job.slot.length for job in jobs),
            cache_bytes=pages * self._page_bytes + window * sum(s.length > 0 for s in target.slots),
            cache_capacity_bytes=capacity,
            checkpoints=len(loaded.slots.checkpoints),
        )

    def close(self) -> None:
        """Cancel what is running, and free the model's memory and threads now."""
        with self._turns.take():
            if self._loaded:
                self._loaded.scheduler.close()
            self._loaded = None
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for(self, generation: Generation) -> None:
        """Step, or let another thread step, until the generation has a piece or is done."""

        def ready() -> bool:
            return bool(generation.pieces) or generation.done

        while not ready():
            with self._turns.take(unless=ready) as mine:
                if mine:
                    self._open().scheduler.step()

    def _resolve(self, options: Mapping[str, Any]) -> Settings:
        return self._options.resolve(options, self.settings)

    def _open(self) -> _Loaded:
        if self._loaded is None:
            raise _closed()
        return self._loaded


def _closed() -> BeeError:
    return BeeError("This engine is closed. Make another with Engine.load.")


def _count(name: str, value: object) -> int:
    try:
        return int(integer(0)(value))
    except ValueError as fault:
        raise RequestError(f"{name} got {value!r:.60}: {fault}.") from None
