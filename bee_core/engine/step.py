"""One pass over the weights: draft, verify and commit for replies, and prefill for prompts."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence

import attrs

from .._sampling import Candidates
from ..contracts.batch import Rows
from ..contracts.strategy import Budget, Committed
from ._tree import TokenTree
from .drafting import PLAIN, Cost, Draft, Drafting
from .generation import Generation
from .prompt import Prompt
from .sampler import Logits
from .target import Chunk, Role, Slot, Target


@attrs.define(eq=False)
class Job:
    """A generation's stay in a slot. Only the scheduler changes it."""

    generation: Generation
    slot: Slot
    prompt: Prompt  # What to prefill: after a pre-emption, the reply so far as well.
    checkpoints: list[int]  # Still to take, ascending.
    short: bool  # Whether the part of the prompt that is not cached fits a decode batch.
    budget: Budget = PLAIN  # For the coming step.
    encoding: Iterator[bool] | None = None  # The work left on the next chunk's pictures.

    @property
    def remaining(self) -> int:
        """Tokens still to prefill."""
        return max(0, len(self.prompt.tokens) - self.slot.length)

    @property
    def pause(self) -> int:
        """Where prefill must next stop."""
        return self.checkpoints[0] if self.checkpoints else len(self.prompt)


def run(
    role: Role,
    replies: Sequence[Job],
    prompts: Mapping[Job, Chunk],
    target: Target,
    drafting: Drafting,
    scratch: Candidates,
    *,
    overlap: bool,
) -> None:
    """Give each reply at least one more token. A fault in a plugin fails its own job alone.

    With `overlap`, the last of them becomes text while the device works on the next pass.
    """
    began, speculating = time.perf_counter(), bool(drafting.names and replies)
    drafts = [_anchored(job) for job in replies]
    if speculating:
        drafting.propose(drafts)
    drafted = time.perf_counter()

    trees = [
        Chunk.of_tree(job.slot, draft.tree, job.generation.shift)
        for job, draft in zip(replies, drafts, strict=True)
    ]
    result, taps = target.forward(role, [*trees, *prompts.values()])
    _emit(replies)
    starting = [job for job, chunk in prompts.items() if chunk.wanted and job.generation.max_tokens]
    logits = Logits(result, [job.generation.sampler for job in (*replies, *starting)], scratch)
    ranked, paths, kept_rows, rows = time.perf_counter(), [], [], 0
    for draft in drafts:
        paths.append(_accept(draft, drafting.names, logits, rows))
        kept_rows += [rows + node for node in paths[-1]]
        rows += draft.tree.size
    if not overlap:
        _emit(replies)
    # Sampling costs the same for each token however it came, so it is no cost of drafting.
    further = (time.perf_counter() - ranked) * (1 - len(replies) / max(len(kept_rows), 1))
    target.commit(trees, paths)
    verified = time.perf_counter()

    if speculating:
        _observe(replies, trees, drafting, None if taps is None else taps.take(kept_rows))
    seconds = (drafted - began, verified - drafted - further, time.perf_counter() - verified)
    unusual = (speculating and drafting.prepared()) or bool(prompts)
    cost = Cost(len(replies), rows, seconds, unusual)
    for draft, path, tree in zip(drafts, paths, trees, strict=True):
        _report(draft, path, tree.start, cost, drafting)
    _finish_chunks(prompts, drafting, logits, taps, rows)


def _anchored(job: Job) -> Draft:
    """A tree of the reply's last token, with room for its budget."""
    tree = TokenTree(job.generation.tokens[-1], 1 + sum(job.budget))
    return Draft(job.generation, job.slot.number, job.budget, tree)


def _emit(replies: Sequence[Job]) -> None:
    for job in replies:
        try:
            job.generation.emit()
        except Exception as fault:
            job.generation.fail(fault)


def _accept(draft: Draft, names: list[str], logits: Logits, row: int) -> list[int]:
    """Sample as plain decoding would, and go down the tree for as long as it holds the token."""
    generation, tree, path = draft.generation, draft.tree, [0]

    def source_of(token: int) -> str:
        child = tree.child(path[-1], token)
        return names[tree.source(child)] if child > 0 else ""

    try:
        if draft.fault:
            raise draft.fault
        while not generation.ending:
            node = path[-1]
            token = generation.advance(logits, row + node, source_of, draft.sampled.get(node))
            if token is None or (child := tree.child(node, token)) < 0:
                break
            path.append(child)
    except Exception as fault:
        generation.fail(fault)
    return path


def _observe(
    jobs: Sequence[Job], trees: Sequence[Chunk], drafting: Drafting, taps: Rows | None
) -> None:
    committed = [
        Committed(job.slot.number, tree.start, job.generation.tokens[tree.start : job.slot.length])
        for job, tree in zip(jobs, trees, strict=True)
    ]
    try:
        drafting.observe(committed, taps, False)
    except Exception:
        # The strategies may have taken in any part of the step, so each sequence starts afresh.
        row = 0
        for job, kept in zip(jobs, committed, strict=True):
            rows, row = range(row, row + len(kept.tokens)), row + len(kept.tokens)
            try:
                earlier = job.generation.tokens[: kept.start]
                drafting.restore(kept.slot, earlier, [None] * len(drafting.names))
                drafting.observe([kept], None if taps is None else taps.take(rows), False)
            except Exception as fault:
                job.generation.fail(fault)


def _report(draft: Draft, path: list[int], context: int, cost: Cost, drafting: Drafting) -> None:
    generation, tree = draft.generation, draft.tree
    generation.count_step(tree.size - 1, len(path) - 1, tree.depth)
    # A last step is cut short, and would mislead the controller.
    if generation.draft_limit.depth and not generation.ending:
        try:
            drafting.report(draft, path, context, cost)
        except Exception as fault:
            generation.fail(fault)


def _finish_chunks(
    prompts: Mapping[Job, Chunk], drafting: Drafting, logits: Logits, taps: Rows | None, row: int
) -> None:
    """Hand out the taps and logits of prompts, which both begin at `row`."""
    logit_row = row
    for job, chunk in prompts.items():
        rows = range(row, row + len(chunk.tokens))
        logit_rows = range(logit_row, logit_row + chunk.wanted)
        row, logit_row = rows.stop, logit_rows.stop
        upcoming = max(0, job.pause - chunk.stop)
        committed = Committed(job.slot.number, chunk.start, chunk.tokens, upcoming)
        try:
            drafting.observe([committed], None if taps is None else taps.take(rows), True)
            job.generation.take_prompt_logits(logits, logit_rows, chunk.stop)
        except Exception as fault:
            job.generation.fail(fault)
