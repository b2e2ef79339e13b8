"""The strategy: each pass of the drafter adds one token to every sequence's draft."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import attrs
import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.backend import TAPS, Runner, Snapshot
from bee_core.contracts.batch import Batch, Rows, Segment, Top, text_coordinates
from bee_core.contracts.ops import Norm
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.contracts.strategy import (
    Budget,
    Committed,
    DraftRequest,
    Proposal,
    StrategyContext,
    StrategyPlan,
)
from bee_core.drafting import Chain
from bee_core.host_rows import HostRows

from . import ASSISTANT, gemma, has_block, has_companion, qwen
from .drafter import Drafter, final_norm
from .history import Histories
from .short_list import ShortList

USUAL_DEPTH = 3  # Each draft costs a pass, and a block is trained to see one token ahead.
WAITING_ROWS = 16
PREFILL_ROWS = 256


@attrs.define(eq=False)
class _Draft:
    chain: Chain
    states: list[Floats] = attrs.Factory(list)  # The drafter's own, one for each token so far.


class _Rows(NamedTuple):
    """One sequence's part of a pass."""

    segment: Segment
    tokens: Sequence[int]
    inputs: dict[str, Floats]


class Mtp:
    def __init__(
        self,
        drafter: Drafter,
        runner: Runner,
        histories: Histories,
        norm: Norm,
        short_list: int,
        temperature: float | Literal["auto"],
    ) -> None:
        self._drafter, self._runner, self._histories = drafter, runner, histories
        self._norm_weight, self._epsilon = norm.weight.floats(), norm.epsilon
        self._short_size, self._temperature = short_list, temperature
        self._short_lists: dict[int, ShortList] = {}

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        assert taps is not None
        first = 0
        for run in committed:
            self._histories.extend(run, taps.take(range(first, first + len(run.tokens))))
            first += len(run.tokens)
            if run.start == 0:
                self._begin(run.slot)
            self._short_lists[run.slot].add(run.tokens)

    def save(self, slot: int) -> Snapshot:
        return self._histories.save(slot)

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        self._histories.restore(slot, snapshot)
        self._begin(slot)
        self._short_lists[slot].add(tokens)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        drafts = [_Draft(Chain(each, self._temperature, conditional=True)) for each in requests]
        for request in requests:
            self._short_lists[request.slot].add(request.tokens[-1:])
        histories = self._histories.by_slot
        growing = [draft for draft in drafts if len(histories[draft.chain.request.slot].tokens)]
        while growing:
            self._extend(growing)
            growing = [draft for draft in growing if not draft.chain.finished]
        return [draft.chain.proposal() for draft in drafts]

    def _begin(self, slot: int) -> None:
        self._short_lists[slot] = ShortList(self._drafter.head, self._short_size)

    def _extend(self, drafts: Sequence[_Draft]) -> None:
        chains = [draft.chain for draft in drafts]
        lists = [self._short_lists[chain.request.slot] for chain in chains]
        short = self._short_size < self._drafter.head.rows and not any(s.overflows for s in lists)
        parts = list(map(self._advancing if self._drafter.advances else self._standing, drafts))
        last_rows = np.cumsum([part.segment.count for part in parts], dtype=np.int32) - 1
        positions = [s.start + row for s, _, _ in parts for row in range(s.count)]
        coordinates = text_coordinates(positions)
        coordinates[:, 1] += not self._drafter.advances  # See gemma.py.
        batch = Batch(
            "decode",
            [part.segment for part in parts],
            np.concatenate([part.tokens for part in parts]).astype(np.int32),
            coordinates,
            wanted=last_rows,
            graph="short" if short else "whole",
            inputs={
                name: HostRows(np.vstack([part.inputs[name] for part in parts]))
                for name in parts[0].inputs
            },
        )
        logits, taps = self._runner.forward(batch)
        assert logits is not None and taps is not None
        candidates = max(chain.candidates for chain in chains)
        top = logits.top(candidates, any(chain.needs_probabilities for chain in chains))
        for row, output in enumerate(taps.take(last_rows.tolist()).numpy()):
            own = np.s_[row : row + 1, : chains[row].candidates]
            total = None if top.log_total is None else top.log_total[row : row + 1]
            best = Top(top.ids[own], top.values[own], total)
            normed = output[: self._drafter.head.columns]
            chains[row].extend(lists[row].merged(best, normed) if short else best)
            drafts[row].states.append(output[-len(self._norm_weight) :].copy())

    def _advancing(self, draft: _Draft) -> _Rows:
        """First the waiting rows, which the anchor completes and so commits. Then the whole draft
        each time: it is never committed, and a few rows cost no more than one."""
        request, histories = draft.chain.request, self._histories.by_slot
        history, tokens = histories[request.slot], draft.chain.tokens
        if tokens:
            parents = np.arange(-1, len(tokens) - 1, dtype=np.int32)
            segment = Segment(request.slot, history.stored, len(tokens), parents)
            return _Rows(segment, tokens, {"state": np.stack(draft.states)})
        count = len(history.tokens)
        histories[request.slot] = history.after(count)
        following = [*history.tokens[1:], request.tokens[-1]]
        segment = Segment(request.slot, history.stored, count)
        return _Rows(segment, following, {"state": self._target_states(history.taps)})

    def _standing(self, draft: _Draft) -> _Rows:
        """One uncommitted row, in the place of the last committed token."""
        request = draft.chain.request
        self._histories.flush(request.slot)
        history = self._histories.by_slot[request.slot]
        state = draft.states[-1] if draft.states else self._target_states(history.taps)
        segment = Segment(request.slot, history.stored, 1, np.array([-1], np.int32))
        token = draft.chain.tokens[-1:] or [request.tokens[-1]]
        return _Rows(segment, token, {"state": state, "taps": history.taps})

    def _target_states(self, taps: Floats) -> Floats:
        last = taps[:, -len(self._norm_weight) :]
        rms = np.sqrt(np.square(last).mean(axis=1, keepdims=True) + self._epsilon)
        return np.asarray(last / rms * self._norm_weight, np.float32)


def _describe(context: StrategyContext) -> Drafter:
    target = context.target
    file = context.draft_file if context.draft_file and has_companion(context) else target.file
    if file.architecture == ASSISTANT:
        return gemma.describe(file, target)
    if not has_block(file):
        raise ConfigError(
            f"--spec-type mtp needs an MTP block, and {file.path.name} has none. Give its mtp- "
            "companion or its Gemma 4 assistant with --spec-draft-model, or use another strategy."
        )
    return qwen.describe(file, target)


def plan(context: StrategyContext) -> StrategyPlan:
    settings, target, drafter = context.settings, context.limits, _describe(context)
    depth = settings["spec_draft_n_max"] if "spec_draft_n_max" in settings.stated else USUAL_DEPTH
    rows = max(WAITING_ROWS, depth)
    limits = Limits(
        target.slots, target.context + rows, max(PREFILL_ROWS, rows), rows, target.slots
    )
    reach, head = min(settings["spec_mtp_ctx"], target.context), drafter.head
    short_list = min(settings["spec_mtp_short_list"] or head.rows, head.rows)
    graphs = {"context": drafter.context, "whole": drafter.draft_graph(head)}
    if short_list < head.rows:
        graphs["short"] = drafter.draft_graph(head.slice_rows(0, short_list))

    def open_(runner: Runner | None) -> Mtp:
        assert runner is not None
        histories, norm = Histories(runner, limits, reach), final_norm(context.target)
        return Mtp(drafter, runner, histories, norm, short_list, settings["spec_draft_temp"])

    return StrategyPlan(
        open_,
        Budget(depth),
        taps=drafter.taps,
        features=frozenset({TAPS}),
        program=Program(graphs, RecentCache(reach), limits),
        gives_distributions=True,
    )
