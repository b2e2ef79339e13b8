"""The engine as the routes see it: tasks go in, and replies come out."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from pathlib import Path

import attrs

from bee_core import Engine, Generation, Prompt, RequestError
from bee_core.contracts.steering import Constraint
from bee_core.loading.gguf_file import open_gguf
from bee_core.logs import get_logger
from bee_core.plugins.registry import Registry
from bee_core.text.thinking import Thinking

from .conversation import Conversations
from .images import Images
from .metrics import Metrics
from .options import listed
from .reading.calls import CallForm
from .reading.parser import Layout
from .reply import Choice, Reply
from .steering import grammars, pacer
from .steering.constraint import GrammarConstraint
from .steering.matchers import Matchers
from .task import Task, Tool
from .task_reader import MOST_CHOICES, TaskReader

log = get_logger("server")


@attrs.frozen(eq=False)
class Order:
    """One choice, ready to submit."""

    prompt: Prompt
    layout: Layout
    constraint: Constraint | None
    pacer: pacer.Pacer


class Service:
    """`prepare` may be slow, and runs on any thread. `reply` is for the event loop."""

    def __init__(self, engine: Engine, registry: Registry, images: Images) -> None:
        settings = engine.settings
        per_request = tuple(each.name for each in registry.options.values() if each.per_request)
        aliases = listed((settings["alias"] or "",))
        self.names = aliases or [settings["hf_repo"] or Path(settings["model"]).name]
        self.model_size = _model_size(Path(settings["model"]))
        self.engine = engine
        self.images = images
        self.read_task = TaskReader(settings, per_request, engine.vocabulary)
        self.conversations = Conversations(engine)
        self.metrics = Metrics(engine)
        self.latest: dict[int, tuple[int, Task, Generation]] = {}  # By slot; with its number.
        self._matchers = Matchers(engine.vocabulary)
        self._numbers = itertools.count()
        self._work = threading.Event()
        engine.submit([0]).cancel()  # Settings that no request could use are refused now.
        engine.step()

    def run(self, until: threading.Event) -> None:
        """Step the engine on this thread."""
        while not until.is_set():
            if self._work.wait(0.2):
                self._work.clear()
                busy = True
                while busy and not until.is_set():
                    busy = self.engine.step()
                    self.metrics.note_step()

    def prepare(self, task: Task) -> list[Order]:
        if len(task.prompts) * task.choices > MOST_CHOICES:
            raise RequestError(f"A request may ask for {MOST_CHOICES} completions. Split it up.")
        if task.chat:
            prompts = [self.conversations.prompt(task.chat, task.options)]
        else:
            prompts = [self.engine.prepare(tokens) for tokens in task.prompts]
        tools = task.chat.callable_tools() if task.chat else []
        grammar = self._grammar(task, tools)
        return [self._order(task, p, tools, grammar) for p in prompts for _ in range(task.choices)]

    @contextlib.contextmanager
    def reply(self, task: Task, orders: list[Order]) -> Iterator[Reply]:
        """However the block is left, the engine then spends no more on this task."""
        reply = Reply(task, self.engine, self.names[0])
        try:
            for index, order in enumerate(orders):
                generation = self._submit(reply, order, index % task.choices)
                reply.choices.append(Choice(index, generation, order.layout))
                self._work.set()
            yield reply
        finally:
            reply.cancel()

    @property
    def _form(self) -> CallForm:
        return self.conversations.traits.form or CallForm.JSON

    def _grammar(self, task: Task, tools: list[Tool]) -> str:
        if task.gbnf and (tools or task.schema is not None):
            raise RequestError("'grammar' cannot be used with tools or a schema. Leave one out.")
        if task.gbnf:
            return grammars.from_gbnf(task.gbnf)
        answer = "" if task.schema is None else grammars.from_schema(task.schema, task.strict)
        if not (task.chat and tools):
            return answer
        several = task.chat.parallel_calls
        if several is None:
            several = self.conversations.traits.parallel_calls and not task.chat.named_tool
        otherwise = "" if task.chat.tool_choice == "required" else answer
        return grammars.from_tools(tools, self._form, several, otherwise)

    def _order(self, task: Task, prompt: Prompt, tools: list[Tool], grammar: str) -> Order:
        vocabulary, tokens = self.engine.vocabulary, prompt.tokens.tolist()
        # The pacer and the constraint each follow the reply for themselves.
        thinking, paced = (Thinking(vocabulary, tokens, calls=bool(tools)) for _ in range(2))
        if task.chat is None:
            raw = GrammarConstraint(self._matchers, grammar) if grammar else None
            return Order(prompt, Layout(), raw, pacer.Pacer(task, vocabulary, paced, False))
        optional = bool(tools) and task.chat.tool_choice == "auto" and task.schema is None
        constraint = None
        if grammar:
            trigger = grammars.call_trigger(tools, self._form) if optional else None
            may_think = self.conversations.traits.thinks and not thinking.closed_by_prompt
            constraint = GrammarConstraint(self._matchers, grammar, thinking, trigger, may_think)
        layout = Layout(task.reasoning_format != "none", thinking.inside, tools, self._form)
        must_answer = bool(grammar) and not optional
        return Order(prompt, layout, constraint, pacer.Pacer(task, vocabulary, paced, must_answer))

    def _submit(self, reply: Reply, order: Order, sibling: int) -> Generation:
        task, bell, number = reply.task, reply.bell, next(self._numbers)

        def listener(generation: Generation) -> None:
            if generation.slot is not None:
                self.latest[generation.slot] = number, task, generation
                self.metrics.note_busy_slot()
            if generation.done:
                self.metrics.record(generation)
                _log_end(number, generation)
            bell.ring(generation)

        options, seed = task.options, task.options.get("seed", self.engine.settings["seed"])
        if sibling and isinstance(seed, int) and seed not in (-1, 2**32 - 1):
            options = options | {"seed": seed + sibling}  # Or the choices would all be the same.
        return self.engine.submit(
            order.prompt,
            constraint=order.constraint,
            guards={pacer.NAME: order.pacer},
            top_logprobs=task.top_logprobs,
            max_branches=task.max_branches,
            listener=listener,
            **options,
        )


def _model_size(path: Path) -> dict[str, int]:
    weights = open_gguf(path).weights.values()
    values = sum(math.prod(weight.shape) for weight in weights)
    return {"n_params": values, "size": sum(weight.nbytes for weight in weights)}


def _log_end(number: int, generation: Generation) -> None:
    if (result := generation.result) is None:
        return  # Its error is logged where it is answered.
    counters, timings = generation.counters, result.timings
    drafts = f", {counters.accepted} of {counters.drafted} drafts accepted" * bool(counters.drafted)
    log.info(
        f"Request {number}: reused {counters.cached} tokens, read {counters.evaluated} at "
        f"{timings['prompt_per_second']:.1f}/s, wrote {counters.predicted} at "
        f"{timings['predicted_per_second']:.1f}/s{drafts}; {result.stop_detail or result.stop_type}"
    )
    for report in result.reports.values():
        if report.get("notice"):
            log.warning(f"Request {number}: {report['notice']}")
