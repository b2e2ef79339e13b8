"""Continuous batching: which request gets a slot and pages, and what runs in each step."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

from ..contracts.arrays import Floats
from ..contracts.strategy import Committed
from ..logs import get_logger
from .drafting import Drafting
from .generation import Generation
from .prompt import Prompt
from .prompt_cache import checkpoint_places
from .slots import Slots
from .step import PLAIN, Job, decode
from .target import Target

log = get_logger("engine")

# While other replies stream, a prompt advances by so many rows between two of their tokens.
SHARED_PREFILL_ROWS = 64


class Scheduler:
    """`waiting` takes requests from any thread. All else is for one thread at a time."""

    def __init__(
        self,
        target: Target,
        drafting: Drafting,
        slots: Slots,
        end_tokens: frozenset[int],
        exact_prefill: bool,
    ) -> None:
        self.waiting: deque[Generation] = deque()
        self.jobs: list[Job] = []  # Oldest first.
        self.closed = False
        self._target = target
        self._drafting = drafting
        self._slots = slots
        self._end_tokens = end_tokens
        self._exact_prefill = exact_prefill

    @property
    def busy(self) -> bool:
        return bool(self.jobs or self.waiting)

    def step(self) -> None:
        """Run at most one chunk of a prompt, and one decoding step of every other sequence."""
        self._retire()
        self._admit()
        decoding = [job for job in self.jobs if not job.prefilling]
        # The shortest first, so that a long prompt does not hold up a short one.
        prefilling = (job for job in self.jobs if job.prefilling)
        first = min(prefilling, key=lambda job: job.prefill_until - job.slot.length, default=None)
        if first is not None:
            with self._running([first]):
                self._prefill(first, shared=bool(decoding))
        if decoding := self._make_room(decoding):
            with self._running(decoding):
                decode(decoding, self._target, self._drafting)

    def score(self, prompt: Prompt, logits: Floats) -> None:
        """Fill in the logits of a prompt's last rows, as soon as a slot and pages come free."""
        self._retire()
        limits = self._target.limits
        while len(self.jobs) == limits.slots or not (
            slot := self._slots.acquire(prompt.keys, prompt.tokens, reuse=False)
        ):
            self.step()
        first = len(prompt) - len(logits)
        scored_rows = min(limits.wanted_rows, limits.prefill_rows)
        edges = [*range(0, first, limits.prefill_rows), *range(first, len(prompt), scored_rows)]
        try:
            for start, stop in itertools.pairwise([*edges, len(prompt)]):
                wanted = stop - start if start >= first else 0
                rows = prompt.coordinates[start:stop], prompt.embeddings(start, stop)
                result = self._target.prefill(slot, prompt.tokens[start:stop], wanted, *rows).result
                if wanted and result is not None:
                    logits[start - first : stop - first] = result.numpy()
        finally:
            self._slots.release(slot, None)

    def close(self) -> None:
        self.closed = True  # First, so that a request which comes too late for this can tell.
        for generation in [*self.waiting, *(job.generation for job in self.jobs)]:
            generation.cancel()
        self._retire()

    @contextlib.contextmanager
    def _running(self, jobs: Sequence[Job]) -> Iterator[None]:
        """A pass that fails or is interrupted leaves its slots unknown, so it ends their jobs."""
        try:
            yield
        except BaseException as fault:
            for job in jobs:
                job.generation.error = fault
            if not isinstance(fault, Exception):
                raise
        finally:
            for job in jobs:
                if job.generation.ending:
                    self._release(job)
                else:
                    _notify(job.generation)

    def _retire(self) -> None:
        for job in [job for job in self.jobs if job.generation.cancelled or job.generation.ending]:
            self._release(job)
        for generation in [each for each in self.waiting.copy() if each.cancelled]:
            self.waiting.remove(generation)
            _conclude(generation)

    def _release(self, job: Job) -> None:
        generation = job.generation
        self.jobs.remove(job)
        reusable = generation.error is None and generation.request.settings["cache_prompt"]
        self._slots.release(job.slot, generation.keys() if reusable else None)
        _conclude(generation)

    def _admit(self) -> None:
        while self.waiting and len(self.jobs) < self._target.limits.slots:
            generation = self.waiting[0]
            try:
                job = self._start(generation)
            except Exception as fault:
                generation.error = fault
                _conclude(self.waiting.popleft())
                continue
            if job is None:
                return
            self.jobs.append(job)
            self.waiting.popleft()

    def _start(self, generation: Generation) -> Job | None:
        settings, keys = generation.request.settings, generation.keys()
        reuse = settings["cache_prompt"]
        shared = self._slots.longest_shared(keys) if reuse else 0
        slot = self._slots.acquire(keys, generation.tokens, reuse)
        if slot is None:
            return None
        generation.slot = slot.number
        if generation.counters.predicted:  # It was set aside: rebuild all but the anchor.
            return Job(generation, slot, [], generation.size - 1)
        generation.counters.cached, generation.counters.evaluated = slot.length, 0
        places = []
        if reuse and (room := self._slots.checkpoints.room):
            every = settings["checkpoint_every_n_tokens"]
            ends = self._end_tokens
            places = checkpoint_places(generation.tokens, slot.length, shared, ends, every)[-room:]
        return Job(generation, slot, places, generation.size)

    def _prefill(self, job: Job, shared: bool) -> None:
        began = time.perf_counter()
        generation, slot = job.generation, job.slot
        start, rows = slot.length, self._target.limits.prefill_rows
        pause = job.checkpoints[0] if job.checkpoints else job.prefill_until
        if self._exact_prefill:
            stop = min(pause, start + (min(rows, SHARED_PREFILL_ROWS) if shared else rows))
        else:  # Fixed boundaries, so that the load on the engine cannot change the arithmetic.
            stop = min(pause, (start // rows + 1) * rows)
        tokens, last = generation.tokens[start:stop], stop == generation.size
        embeddings = generation.request.prompt.embeddings(start, stop)
        coordinates = generation.coordinates(start, stop)
        logits, taps = self._target.prefill(slot, tokens, int(last), coordinates, embeddings)
        self._drafting.observe([Committed(slot.number, start, tokens, pause - stop)], taps, True)
        if job.checkpoints and stop == pause:
            self._slots.checkpoints.save(slot, generation.request.prompt.keys)
            job.checkpoints.pop(0)
        if generation.counters.predicted:
            return
        if last and not generation.remaining:
            generation.stop("limit", "token_limit")
        elif last:
            assert logits is not None
            shortlist = generation.shortlist
            generation.advance(logits, 0, logits.top(shortlist) if shortlist else None)
        generation.counters.evaluated += len(tokens)
        generation.counters.prompt_seconds += time.perf_counter() - began

    def _make_room(self, decoding: list[Job]) -> list[Job]:
        """Give each job its budget and pages. When the pool runs dry, the youngest waits."""
        for job in decoding:
            try:
                job.choose_budget()
            except Exception as fault:
                job.generation.error = fault
                self._release(job)
        for job in decoding:
            slot = job.slot
            while job in self.jobs and not self._slots.reserve(slot, slot.length, job.budget.depth):
                if job.budget.depth:  # A draft is not worth another request's pages.
                    job.budget = PLAIN
                else:
                    self._set_aside(self.jobs[-1])
        return [job for job in decoding if job in self.jobs]

    def _set_aside(self, job: Job) -> None:
        log.info("The shared context is full, so a request waits for another to finish.")
        self.jobs.remove(job)
        self._slots.release(job.slot, None)
        job.generation.slot = None
        self.waiting.appendleft(job.generation)


def _conclude(generation: Generation) -> None:
    if generation.error is None:
        generation.stop("cancelled")  # Unless it already has an ending.
        try:
            generation.finish()
        except Exception as fault:
            generation.error = fault
    _notify(generation)


def _notify(generation: Generation) -> None:
    if listener := generation.request.listener:
        try:
            listener(generation)
        except Exception:
            log.exception("A request's listener raised, so the request is cancelled.")
            generation.cancel()
