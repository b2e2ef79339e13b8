"""One step of decoding, for all running sequences: draft, verify, commit."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..contracts.batch import Rows, Top
from ..contracts.strategy import Budget, Committed, DraftRequest, StepReport
from .drafting import Draft, Drafting
from .generation import Generation
from .target import Slot, Target, Verification

PLAIN = Budget(0)


@attrs.define(eq=False)
class Job:
    """A generation that holds a slot."""

    generation: Generation
    slot: Slot
    checkpoints: list[int]  # Still to take, ascending.
    prefill_until: int
    budget: Budget = PLAIN  # For the coming step.

    @property
    def prefilling(self) -> bool:
        return self.slot.length < self.prefill_until

    def choose_budget(self) -> None:
        """Ask the controller, within what the reply's length and the window allow."""
        request, slot = self.generation.request, self.slot
        limit = request.draft_limit
        self.budget = PLAIN
        if limit.depth:
            wish = request.controller.budget(limit)
            room = min(self.generation.remaining - 1, slot.pages.max_depth(slot.length))
            # A draft shorter than the request's minimum would be made only to be dropped.
            depth = max(wish.depth, request.settings["spec_draft_n_min"]) if wish.depth > 0 else 0
            if (depth := min(depth, limit.depth, room)) > 0:
                self.budget = Budget(depth, max(0, min(wish.branches, limit.branches)))


class _Cost(NamedTuple):
    """Of a whole step."""

    sequences: int
    rows: int
    seconds: tuple[float, float, float]  # Proposing, verifying and observing.
    prepared: bool


def decode(jobs: Sequence[Job], target: Target, drafting: Drafting) -> None:
    """Give each job at least one more token. A fault in a plugin fails its own job alone."""
    began, preparations = time.perf_counter(), drafting.preparations
    shortest = [job.generation.request.settings["spec_draft_n_min"] for job in jobs]
    drafts = drafting.propose([_draft_request(job) for job in jobs], shortest)
    drafted = time.perf_counter()

    starts = [job.slot.length for job in jobs]
    trees = [
        Verification(job.slot, draft.tree, job.generation.shift)
        for job, draft in zip(jobs, drafts, strict=True)
    ]
    logits, taps = target.verify(trees)
    assert logits is not None
    shortlist = max(job.generation.shortlist for job in jobs)
    top = logits.top(shortlist) if shortlist else None
    paths, kept_rows, rows = [], [], 0
    for job, draft in zip(jobs, drafts, strict=True):
        paths.append(_accept(job.generation, draft, drafting.names, logits, top, rows))
        kept_rows += [rows + node for node in paths[-1]]
        rows += draft.tree.size
    target.commit(trees, paths)
    verified = time.perf_counter()

    if drafting.names:
        _observe(jobs, starts, drafting, None if taps is None else taps.take(kept_rows))
    seconds = (drafted - began, verified - drafted, time.perf_counter() - verified)
    cost = _Cost(len(jobs), rows, seconds, drafting.preparations != preparations)
    for job, draft, path, start in zip(jobs, drafts, paths, starts, strict=True):
        _report(job, draft, path, start, cost)


def _draft_request(job: Job) -> DraftRequest:
    generation = job.generation
    return DraftRequest(
        slot=job.slot.number,
        tokens=generation.tokens,
        budget=job.budget,
        min_probability=generation.request.settings["spec_draft_p_min"],
        temperature=generation.sampler.temperature,
        seed=generation.seed,
    )


def _accept(
    generation: Generation, draft: Draft, names: list[str], logits: Rows, top: Top | None, row: int
) -> list[int]:
    """Sample as plain decoding would, and go down the tree for as long as it holds the token."""
    tree, path = draft.tree, [0]

    def source_of(token: int) -> str:
        child = tree.child(path[-1], token)
        return names[tree.source(child)] if child > 0 else ""

    generation.error = draft.fault
    try:
        while not generation.ending:
            node = path[-1]
            token = generation.advance(logits, row + node, top, source_of, draft.sampled.get(node))
            if token is None or (child := tree.child(node, token)) < 0:
                break
            path.append(child)
    except Exception as fault:
        generation.error = fault
    return path


def _observe(
    jobs: Sequence[Job], starts: Sequence[int], drafting: Drafting, taps: Rows | None
) -> None:
    committed = [
        Committed(job.slot.number, start, job.generation.tokens[start : job.slot.length])
        for job, start in zip(jobs, starts, strict=True)
    ]
    try:
        drafting.observe(committed, taps, False)
    except Exception:
        if len(jobs) == 1:
            raise
        # The strategies may have taken in any part of the step, so each sequence starts afresh.
        row = 0
        for job, run in zip(jobs, committed, strict=True):
            rows, row = range(row, row + len(run.tokens)), row + len(run.tokens)
            try:
                earlier = job.generation.tokens[: run.start]
                drafting.restore(run.slot, earlier, [None] * len(drafting.names))
                drafting.observe([run], None if taps is None else taps.take(rows), False)
            except Exception as fault:
                job.generation.error = fault


def _report(job: Job, draft: Draft, path: list[int], context: int, cost: _Cost) -> None:
    generation, tree = job.generation, draft.tree
    counters = generation.counters
    counters.steps += 1
    counters.drafted += tree.size - 1
    counters.accepted += len(path) - 1
    counters.draft_depth = tree.depth
    if not generation.request.draft_limit.depth or generation.ending:
        return  # A last step is cut short, and would mislead the controller.
    off_path = sum(node > draft.main_path for node in path)
    report = StepReport(
        job.budget, tree.size - 1, tree.depth, len(path) - 1, off_path, context,
        cost.sequences, cost.rows, *cost.seconds, prepared=cost.prepared,
    )  # fmt: skip
    try:
        generation.request.controller.observe(report)
    except Exception as fault:
        generation.error = fault
