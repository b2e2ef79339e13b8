"""The engine as the routes see it: tasks go in, and replies come out."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from bee_core import ContextOverflowError, Engine, Generation, ModelError, Prompt, RequestError
from bee_core.loading.gguf_file import open_gguf
from bee_core.logs import get_logger
from bee_core.plugins.registry import Registry

from . import reply_limits
from .conversation import chat_prompt
from .images import Images
from .metrics import Metrics
from .options import listed
from .reply import Choice, Reply
from .task import Task
from .task_reader import MOST_CHOICES, TaskReader
from .web.errors import HttpError

log = get_logger("server")


class Service:
    """`submit` may be slow, and runs on any thread. `reply` is for the event loop."""

    def __init__(self, engine: Engine, registry: Registry, images: Images) -> None:
        settings = engine.settings
        per_request = tuple(each.name for each in registry.options.values() if each.per_request)
        aliases = listed((settings["alias"] or "",))
        self.names = aliases or [settings["hf_repo"] or Path(settings["model"]).name]
        self.model_size = _model_size(Path(settings["model"]))
        self.engine = engine
        self.images = images
        self.read_task = TaskReader(settings, per_request, engine.vocabulary)
        self.metrics = Metrics(engine)
        self.latest: dict[int, tuple[int, Task, Generation]] = {}  # By slot; with its number.
        self._numbers = itertools.count()
        self._work = threading.Event()
        self._step_began = math.inf
        self._logged_fault = ""
        if engine.embedder is None:
            engine.submit([0]).cancel()  # Settings that no request could use are refused now.
            # The first grammar indexes the vocabulary, which would hold up every other thread.
            with contextlib.suppress(RequestError):
                engine.submit([0], json_schema={"type": "object"}).cancel()
            engine.step()

    def run(self, until: threading.Event) -> None:
        """Step the engine on this thread."""
        while not until.is_set():
            if self._work.wait(0.2):
                self._work.clear()
                busy = True
                while busy and not until.is_set():
                    self._step_began = time.monotonic()
                    busy = self.engine.step()
                    self._step_began = math.inf
                    self.metrics.note_step()

    def check_health(self) -> None:
        if fault := self._fault():
            raise HttpError(503, fault)

    def log_health(self) -> None:
        """Tell the operator of a fault, once."""
        fault = self._fault()
        if fault and fault != self._logged_fault:
            log.error(fault)
        self._logged_fault = fault

    def _fault(self) -> str:
        most = self.engine.settings["step_timeout"]
        if time.monotonic() - self._step_began > most:
            return (
                f"A step of the engine has run for over {most:g} s. Restart the server, or raise "
                "--step-timeout if steps are that slow here."
            )
        try:
            self.engine.check_files()
        except ModelError as fault:
            return str(fault)
        return ""

    @contextlib.contextmanager
    def reply(self, task: Task) -> Iterator[Reply]:
        """However the block is left, the engine then spends no more on this task."""
        reply = Reply(task, self.engine, self.names[0])
        try:
            yield reply
        finally:
            reply.cancel()

    def submit(self, reply: Reply) -> None:
        """Prepare the prompts, and give the reply a choice for each completion."""
        task = reply.task
        if len(task.prompts) * task.choices > MOST_CHOICES:
            raise RequestError(f"A request may ask for {MOST_CHOICES} completions. Split it up.")
        if task.chat:
            prompts = [chat_prompt(self.engine, task)]
        else:
            prompts = [self.engine.prepare(tokens) for tokens in task.prompts]
        try:
            for prompt, sibling in itertools.product(prompts, range(task.choices)):
                if not reply.cancelled:
                    generation = self._submit(reply, prompt, sibling)
                    reply.choices.append(Choice(len(reply.choices), generation, task))
        except ContextOverflowError as fault:
            if not task.streams_overflow:
                raise
            reply.error = fault
        finally:
            if reply.cancelled:  # The client left while this thread was at work.
                reply.cancel()
            self._work.set()

    def _submit(self, reply: Reply, prompt: Prompt, sibling: int) -> Generation:
        task, notifier, number = reply.task, reply.notifier, next(self._numbers)

        def listener(generation: Generation) -> None:
            if generation.slot is not None:
                self.latest[generation.slot] = number, task, generation
                self.metrics.note_busy_slot()
            if generation.done:
                self.metrics.record(generation)
                _log_end(number, generation)
            notifier.notify(generation)

        options, seed = (
            task.submit_options(),
            task.options.get("seed", self.engine.settings["seed"]),
        )
        if sibling and isinstance(seed, int) and seed not in (-1, 2**32 - 1):
            options = options | {"seed": seed + sibling}  # Or the choices would all be the same.
        if task.slot is not None and not reply.choices:
            options = options | {"slot": task.slot % self.engine.parallel}
        guards = {reply_limits.NAME: reply_limits.guard_type(task)}
        return self.engine.submit(prompt, guards=guards, listener=listener, **options)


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
