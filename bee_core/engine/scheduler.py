"""Continuous batching: which request gets a slot and pages, and what runs in each step.

Older requests have priority. A younger one may overtake one that does not fit yet, but is
pre-empted as soon as it is all that stands in the way. So a request's wait is bounded by the
requests before it, and a slot is not left idle while one that fits is waiting.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from .._sampling import Candidates
from ..contracts.backend import EXACT_PREFILL, SHARED_PREFILL
from ..contracts.batch import SHARED_PROMPT_ROWS
from ..loading.storage import mapped_files
from ..logs import get_logger
from ..planning.assembly import Assembly
from . import step
from .archive import Archive
from .drafting import PLAIN, Drafting
from .generation import Generation
from .prompt import Prompt, shared_length
from .prompt_cache import WORTH_A_CHECKPOINT, PromptCache, checkpoint_places
from .results import Usage
from .step import Job
from .target import Chunk, Role, Slot, Target

log = get_logger("engine")

# Where prompts may be cut anywhere, they advance by so many tokens between two of a reply's.
INTERLEAVED_TOKENS = 64
# Elsewhere a pass of its own has a fixed cost, which so short a rest of a prompt cannot repay.
SHORT_REST = 256
# On a device with its own memory, a shorter prompt is prefilled sooner than its state is copied.
SHORTEST_DEVICE_CHECKPOINT = 256


class Scheduler:
    """Any thread may append to `requests` and call `usage`. The rest is for one at a time."""

    def __init__(self, assembly: Assembly) -> None:
        blueprint, plan = assembly.fitted.blueprint, assembly.fitted.plan
        width = blueprint.sources.model.vocabulary_size
        self.requests: list[Generation] = []  # Waiting or running, oldest first.
        self.closed = False
        self._files = mapped_files(part.program for part in blueprint.parts)
        self.target = Target(blueprint.program, assembly.runner)
        self._drafting = Drafting(
            blueprint.strategies, assembly.strategies, width, assembly.runners
        )
        self.cache = PromptCache(self.target, self._drafting, plan.checkpoint_count)
        self.archive = Archive.open(assembly, self.target, self.cache)
        self._candidates = Candidates(width)
        self._jobs: dict[Generation, Job] = {}
        self._refused: set[Generation] = set()  # Too large, until pages come free or are shared.
        self._oldest_first = True
        self._end_tokens = blueprint.sources.vocabulary.end_tokens
        self._exact_prefill = EXACT_PREFILL in blueprint.features
        self._shared_prefill = SHARED_PREFILL in blueprint.features
        self._discrete = blueprint.backend.discrete
        self._shortest_checkpoint = SHORTEST_DEVICE_CHECKPOINT if self._discrete else 0
        self._cache_bytes = plan.kv_cache.total
        self._page_bytes = blueprint.program.page_bytes()

    @property
    def busy(self) -> bool:
        return bool(self.requests) or self._transferring

    @property
    def _transferring(self) -> bool:
        return self.archive is not None and self.archive.automatic and self.archive.busy

    def step(self) -> None:
        """Prefill at most one chunk of a long prompt, then run all replies and short prompts."""
        self._retire()
        # An idle engine first ends its saves, whose checkpoints a new request might evict.
        if len(self.requests) > len(self._jobs) and (self._jobs or not self._transferring):
            self._admit()
        replies = self._make_room([job for job in self._running() if not job.remaining])
        alone, sharing = self._plan_prefill(replies)
        if alone:
            self._run("prefill", [], alone)
        if replies or sharing:
            self._run("decode", replies, sharing)
        if self.archive and self._transferring:
            self.archive.work(idle=not self._jobs)

    def idle_slot(self, number: int) -> Slot | None:
        self._retire()
        slot = self.target.slots[number]
        return None if any(job.slot is slot for job in self._jobs.values()) else slot

    def usage(self) -> Usage:
        pool, slots, jobs = self.target.pool, self.target.slots, list(self._jobs.values())
        window = (self._cache_bytes - pool.capacity * self._page_bytes) // len(slots)
        pages = (pool.capacity - pool.free) * self._page_bytes
        return Usage(
            running=len(jobs),
            waiting=max(0, len(self.requests) - len(jobs)),
            context_tokens=sum(job.slot.length for job in jobs),
            cache_bytes=pages + window * sum(slot.length > 0 for slot in slots),
            cache_capacity_bytes=self._cache_bytes,
            checkpoints=len(self.cache.checkpoints),
        )

    def close(self) -> None:
        self.closed = True  # First, so that a request which comes too late for this can tell.
        for generation in self.requests.copy():
            generation.cancel()
        self._retire()
        if self.archive:
            self.archive.close()

    def _check_files(self) -> None:
        for file in self._files:
            file.check()

    def _running(self) -> list[Job]:
        """Oldest first."""
        return [self._jobs[each] for each in self.requests.copy() if each in self._jobs]

    def _plan_prefill(self, replies: Sequence[Job]) -> tuple[dict[Job, int], dict[Job, int]]:
        """Where prompts stop: one in a pass of its own, and those that share the replies' pass."""
        jobs, limits = [job for job in self._running() if job.remaining], self.target.limits
        if not jobs:
            return {}, {}
        # The shortest and the oldest go first by turns, so that neither holds up the other.
        self._oldest_first = not self._oldest_first
        if not self._oldest_first:
            jobs.sort(key=lambda job: job.remaining)
        reply_rows = sum(1 + sum(job.budget) for job in replies)
        if self._exact_prefill:
            room = INTERLEAVED_TOKENS
            crowded = bool(replies) or (len(jobs) > 1 and jobs[0].remaining < room)
            may_share = jobs if crowded else []
        else:  # The load on the engine must not choose a prompt's kernels.
            # A few rows over a round number cost a card a whole wave of blocks.
            room = SHARED_PROMPT_ROWS - reply_rows % (SHARED_PROMPT_ROWS // 2)
            may_share = [j for j in jobs if j.short or j.pause - j.slot.length <= SHORT_REST]
        may_share = [job for job in may_share if self._can_share(job)]

        room = min(room, limits.prefill_rows, limits.rows - reply_rows)
        sharing = {}
        for job in may_share:
            if (count := min(room, job.pause - job.slot.length)) > 0:
                sharing[job] = job.slot.length + count
                room -= count
        first = next((job for job in jobs if job not in may_share), None)
        return {first: self._end_alone(first, bool(replies))} if first else {}, sharing

    def _can_share(self, job: Job) -> bool:
        if not self._shared_prefill or job.generation.scores is not None:
            return False
        return not self.target.needs_own_pass(job.slot, job.prompt)

    def _end_alone(self, job: Job, replying: bool) -> int:
        start, rows = job.slot.length, self.target.limits.prefill_rows
        if not self._exact_prefill:  # Fixed boundaries, for the same arithmetic under any load.
            return min(job.pause, (start // rows + 1) * rows)
        return min(job.pause, start + INTERLEAVED_TOKENS) if replying else job.pause

    def _run(self, role: Role, replies: Sequence[Job], stops: Mapping[Job, int]) -> None:
        began, jobs = time.perf_counter(), [*replies, *stops]
        try:
            self._check_files()
            chunks = self._chunks(stops)
            if replies or chunks:
                means = self.target, self._drafting, self._candidates
                step.run(role, replies, chunks, *means, overlap=self._discrete and len(replies) > 1)
            self._check_files()  # The pass may have read some of another model.
            for job, chunk in chunks.items():
                self._checkpoint(job)
                job.generation.count_prefill(len(chunk.tokens), time.perf_counter() - began)
        except BaseException as fault:
            # A pass that fails or is interrupted leaves its slots unknown, so it ends their jobs.
            for job in jobs:
                job.generation.fail(fault)
            if not isinstance(fault, Exception):
                raise
        finally:
            for job in jobs:
                if job.generation.ending:
                    self._finish(job.generation)
                else:
                    job.generation.notify()

    def _chunks(self, stops: Mapping[Job, int]) -> dict[Job, Chunk]:
        chunks = {}
        for job, stop in stops.items():
            first_wanted = job.generation.first_wanted
            try:  # An image is encoded here, and may fail.
                if not (job.prompt.pictures and self._still_encoding(job, stop)):
                    chunks[job] = self.target.next_chunk(job.slot, job.prompt, stop, first_wanted)
            except Exception as fault:
                job.generation.fail(fault)
        return chunks

    def _still_encoding(self, job: Job, stop: int) -> bool:
        """Do one part of the work on a chunk's pictures, so that other requests do not wait."""
        began, start = time.perf_counter(), job.slot.length
        stop = min(stop, start + self.target.limits.prefill_rows)
        job.encoding = job.encoding or job.prompt.encode_pictures(start, stop)
        if not next(job.encoding, False):
            job.encoding = None
            return False
        job.generation.count_prefill(0, time.perf_counter() - began)
        return True

    def _checkpoint(self, job: Job) -> None:
        # A picture that must not be cut may have carried prefill past a checkpoint's place.
        later = [place for place in job.checkpoints if place > job.slot.length]
        if later == job.checkpoints or job.generation.ending:
            return
        job.checkpoints = later
        self._refused.clear()
        try:
            checkpoint = self.cache.save(job.slot, job.prompt.keys)
            if self.archive:
                self.archive.keep(checkpoint)
        except Exception as fault:
            job.generation.fail(fault)

    def _admit(self) -> None:
        free = self.target.limits.slots - len(self._jobs)
        waiting = [each for each in self.requests.copy() if each not in self._jobs]
        for generation in waiting:
            if not free:
                return
            pinned = self._pinned(generation)
            if generation in self._refused or any(j.slot is pinned for j in self._jobs.values()):
                continue
            try:
                prompt = generation.to_prefill()
                if self._awaits_a_checkpoint(generation, prompt):
                    free -= 1  # Its slot is kept for it.
                    continue
                if generation is waiting[0]:
                    free += self._preempt_overtakers(generation, prompt)
                if self._start(generation, prompt):
                    free -= 1
                else:
                    self._refused.add(generation)
            except Exception as fault:
                generation.fail(fault)
                self._finish(generation)

    def _pinned(self, generation: Generation) -> Slot | None:
        number = generation.pinned_slot
        return None if number is None else self.target.slots[number]

    def _awaits_a_checkpoint(self, generation: Generation, prompt: Prompt) -> bool:
        """Whether one that it can use is coming, from the store or from a prompt in prefill."""
        if not generation.settings["cache_prompt"]:
            return False
        if self.archive and self.archive.is_loading(generation, prompt.keys):
            return True
        coming = 0
        for job in self._jobs.values():
            if job.checkpoints:
                shared = shared_length(prompt.keys[:-1], job.prompt.keys)
                coming = max([coming, *(place for place in job.checkpoints if place <= shared)])
        saved = coming and coming - self.cache.reusable(prompt.keys)
        return saved >= min(WORTH_A_CHECKPOINT, len(prompt) / 2)

    def _preempt_overtakers(self, generation: Generation, prompt: Prompt) -> int:
        """Make room for the oldest waiting request, if only younger ones are in its way."""
        later = self.requests[self.requests.index(generation) :]
        younger = [self._jobs[each] for each in later if each in self._jobs]
        reuse, pinned = generation.settings["cache_prompt"], self._pinned(generation)
        for count in range(len(younger) + 1 if younger else 0):
            victims = younger[len(younger) - count :]
            if self.cache.fits(prompt.keys, reuse, [job.slot for job in victims], pinned):
                for job in victims:
                    self._preempt(job)
                return count
        return 0

    def _start(self, generation: Generation, prompt: Prompt) -> bool:
        settings, cache = generation.settings, self.cache
        reuse = settings["cache_prompt"]
        shared = cache.longest_shared(prompt.keys) if reuse else 0
        slot = cache.acquire(prompt, reuse, self._pinned(generation))
        if slot is None:
            return False
        places = []
        if generation.counters.predicted:
            prompt = prompt.without_last()  # The anchor goes through decoding, as it would have.
        elif reuse and cache.room:
            every = settings["checkpoint_every_n_tokens"]
            places = checkpoint_places(prompt.tokens, slot.length, shared, self._end_tokens, every)
            places = [each for each in places if each >= self._shortest_checkpoint][-cache.room :]
        short = len(prompt) - slot.length <= SHARED_PROMPT_ROWS
        self._jobs[generation] = Job(generation, slot, prompt, places, short)
        generation.enter_slot(slot.number, slot.length)
        return True

    def _make_room(self, replies: list[Job]) -> list[Job]:
        """Give each reply its budget and pages. When the pool runs dry, the youngest waits."""
        for job in replies:
            generation, slot = job.generation, job.slot
            try:
                if generation.draft_limit.depth:
                    deepest = slot.pages.max_depth(slot.length)
                    job.budget = self._drafting.choose_budget(generation, deepest)
            except Exception as fault:
                generation.fail(fault)
                self._finish(generation)
            while generation in self._jobs and slot.pages.missing(slot.length, job.budget.depth):
                if self.cache.reserve(slot, slot.length, job.budget.depth):
                    break
                if job.budget.depth:  # A draft is not worth another request's pages.
                    job.budget = PLAIN
                else:
                    self._preempt(self._running()[-1])
        return [job for job in replies if job.generation in self._jobs]

    def _preempt(self, job: Job) -> None:
        log.info("The shared context is full, so a request waits for another to finish.")
        del self._jobs[job.generation]
        self.cache.release(job.slot, None)
        self._refused.clear()
        job.generation.leave_slot()

    def _retire(self) -> None:
        for generation in self.requests.copy():
            if generation.cancelled or generation.ending:
                self._finish(generation)

    def _finish(self, generation: Generation) -> None:
        if job := self._jobs.pop(generation, None):
            reusable = generation.error is None and generation.settings["cache_prompt"]
            self.cache.release(job.slot, generation.keys() if reusable else None)
        self.requests.remove(generation)
        self._refused.clear()
        generation.finish()
