"""The strategy: one pass of the drafter proposes for every sequence."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Ints
from bee_core.contracts.backend import TAPS, Runner, Snapshot
from bee_core.contracts.batch import Batch, Rows, Segment, text_coordinates
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.contracts.strategy import (
    Budget,
    Committed,
    DraftRequest,
    Proposal,
    StrategyContext,
    StrategyPlan,
)
from bee_core.drafting import Chain, extend_chains
from bee_core.logs import get_logger

from .context import Context
from .dialects import translate
from .drafter import Drafter, describe

PREFILL_ROWS = 64
SHORTEST_BLOCK = 8  # Rows that see one another draft well in a block this short, and no shorter.

log = get_logger("dflash")


class DFlash:
    def __init__(
        self,
        drafter: Drafter,
        runner: Runner,
        context: Context,
        temperature: float | Literal["auto"],
    ) -> None:
        self._drafter = drafter
        self._runner = runner
        self._context = context
        self._temperature = temperature
        self._drafted: set[int] = set()  # Slots, since their last commit.

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        assert taps is not None
        slots = {run.slot for run in committed}
        self._context.extend(committed, taps, idle=() if prefill else slots - self._drafted)
        self._drafted -= slots

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        drafter, selector = self._drafter, self._drafter.selector
        chains = [Chain(each, self._temperature, conditional=bool(selector)) for each in requests]
        depths = [min(request.budget.depth, drafter.block - 1) for request in requests]
        logits, taps = self._forward(requests, depths)
        if selector and taps:
            selector.extend(chains, logits, taps, depths, drafter.token_ids)
        else:
            extend_chains(chains, logits, depths, drafter.token_ids)
        return [chain.proposal() for chain in chains]

    def logits(self, requests: Sequence[DraftRequest], depths: Sequence[int]) -> Rows:
        """For each request, `depth` rows: those of the tokens after its anchor."""
        return self._forward(requests, depths)[0]

    def _forward(
        self, requests: Sequence[DraftRequest], depths: Sequence[int]
    ) -> tuple[Rows, Rows | None]:
        drafter, slots = self._drafter, [request.slot for request in requests]
        self._drafted.update(slots)
        self._context.flush(slots)
        shortest = 0 if drafter.causal else min(drafter.block, SHORTEST_BLOCK)
        segments: list[Segment] = []
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for request, depth in zip(requests, depths, strict=True):
            start, rows = self._context.lengths[request.slot], max(1 + depth, shortest)
            parents = np.arange(-1, rows - 1, dtype=np.int32)
            segments.append(Segment(request.slot, start, rows, parents))
            wanted += range(len(tokens) + 1, len(tokens) + 1 + depth)
            tokens += [int(request.tokens[-1])] + [drafter.mask_token] * (rows - 1)
            positions += range(start, start + rows)
        batch = Batch(
            "decode",
            segments,
            np.array(tokens, np.int32),
            text_coordinates(positions),
            np.array(wanted, np.int32),
            graph="draft",
        )
        logits, taps = self._runner.forward(batch)
        assert logits is not None
        return logits, taps and taps.take(wanted)

    def save(self, slot: int) -> Snapshot | None:
        return self._context.save(slot)

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        self._context.restore(slot, snapshot)


def plan(context: StrategyContext) -> StrategyPlan:
    settings, target = context.settings, context.limits
    if settings["spec_draft_model"] is None:
        raise ConfigError(
            "--spec-type dflash needs a drafter for this target. Give one with "
            "--spec-draft-model or --spec-draft-hf, or make one with `bee dflash train`."
        )
    if settings["spec_dflash_max_slots"] is not None:
        log.info("--spec-dflash-max-slots has no effect: every sequence drafts.")
    file = translate(Path(settings["spec_draft_model"]), context.draft_file)
    drafter = describe(file, context.target)
    depth = min(settings["spec_draft_n_max"], drafter.block - 1)
    tokens = min(settings["spec_dflash_cross_ctx"], target.context)
    limits = Limits(
        slots=target.slots,
        context=target.context + drafter.block,
        prefill_rows=max(PREFILL_ROWS, drafter.block),
        draft_rows=drafter.block,
        wanted_rows=target.slots * max(depth, 1),
    )

    def open_(runner: Runner | None) -> DFlash:
        assert runner is not None
        return DFlash(drafter, runner, Context(runner, limits, tokens), settings["spec_draft_temp"])

    graphs = {"context": drafter.context, "draft": drafter.draft}
    return StrategyPlan(
        open_,
        Budget(depth),
        taps=drafter.taps,
        features=frozenset({TAPS}),
        program=Program(graphs, RecentCache(tokens), limits),
        gives_distributions=True,
    )
