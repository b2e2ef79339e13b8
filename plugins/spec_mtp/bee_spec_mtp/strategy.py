"""The strategy. A pass of the drafter adds one token to every sequence's draft or, where the
backend can feed drafts back itself, makes them whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple, cast

import attrs
import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.backend import TAPS, Runner, Snapshot, WeightReloading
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
from bee_core.drafting import Chain, extend_chains
from bee_core.host_rows import HostRows

from . import ASSISTANT, gemma, has_block, has_companion, qwen
from .device_list import DeviceList, Listing
from .drafter import Drafter, final_norm
from .history import WAITING_ROWS, Histories
from .short_list import HostLists

USUAL_DEPTH = 3  # Each draft costs a pass, and a block is trained to see one token ahead.
DEEPEST_CHAIN = 5  # That is drafted in one pass: each depth is a graph of its own.
LONGEST_LIST = 2**16  # For that too, as the device then holds the list's embeddings.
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
        lists: HostLists | DeviceList,
        graphs: Container[str],
        temperature: float | Literal["auto"],
    ) -> None:
        self._drafter, self._runner, self._histories = drafter, runner, histories
        self._norm_weight, self._epsilon = norm.weight.floats(), norm.epsilon
        self._lists, self._graphs, self._temperature = lists, graphs, temperature

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        assert taps is not None
        first = 0
        for run in committed:
            self._histories.extend(run, taps.take(range(first, first + len(run.tokens))))
            first += len(run.tokens)
            if run.start == 0:
                self._lists.begin(run.slot)
            self._lists.add(run.slot, run.tokens)

    def save(self, slot: int) -> Snapshot:
        return self._histories.save(slot)

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        self._histories.restore(slot, snapshot)
        self._lists.begin(slot)
        self._lists.add(slot, tokens)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        drafts = [_Draft(Chain(each, self._temperature, conditional=True)) for each in requests]
        for request in requests:
            self._lists.add(request.slot, request.tokens[-1:])
        histories = self._histories.by_slot
        growing = [draft for draft in drafts if len(histories[draft.chain.request.slot].tokens)]
        covered = self._lists.covers([draft.chain.request.slot for draft in growing])
        chains = [draft.chain for draft in growing]
        graph = _chain_name(max((chain.request.budget.depth for chain in chains), default=0))
        if covered and graph in self._graphs and not any(chain.draws for chain in chains):
            self._draft_whole(chains, graph)
            growing = []
        while growing:
            self._extend(growing, covered and "short" in self._graphs)
            growing = [draft for draft in growing if not draft.chain.finished]
        return [draft.chain.proposal() for draft in drafts]

    def _draft_whole(self, chains: Sequence[Chain], graph: str) -> None:
        """The waiting rows, which then commit, and after them a row for each draft but the last."""
        parts, kept = [], {}
        for chain in chains:
            (segment, tokens, inputs), more = self._waiting(chain), chain.request.budget.depth - 1
            kept[segment.slot], count = range(segment.count), segment.count + more
            segment = attrs.evolve(segment, count=count, parents=_chain_parents(count))
            state = np.zeros((count, inputs["state"].shape[1]), np.float32)
            state[: len(tokens)] = inputs["state"]
            parts.append(_Rows(segment, [*tokens, *[-1] * more], {"state": state}))
        depths = [chain.request.budget.depth for chain in chains]
        logits, _ = self._forward(graph, parts, depths)
        assert isinstance(self._lists, DeviceList)
        extend_chains(chains, logits, depths, self._lists.tokens)
        self._runner.commit(kept)

    def _extend(self, drafts: Sequence[_Draft], short: bool) -> None:
        chains = [draft.chain for draft in drafts]
        parts = list(map(self._advancing if self._drafter.advances else self._standing, drafts))
        logits, taps = self._forward("short" if short else "whole", parts, [1] * len(parts))
        assert taps is not None
        candidates = max(chain.candidates for chain in chains)
        top = logits.top(candidates, any(chain.needs_probabilities for chain in chains))
        for row, (draft, output) in enumerate(zip(drafts, taps.numpy(), strict=True)):
            chain, normed = draft.chain, output[: self._drafter.head.columns]
            own = np.s_[row : row + 1, : chain.candidates]
            total = None if top.log_total is None else top.log_total[row : row + 1]
            best = Top(top.ids[own], top.values[own], total)
            chain.extend(self._lists.merged(chain.request.slot, best, normed) if short else best)
            draft.states.append(output[-len(self._norm_weight) :].copy())

    def _forward(
        self, graph: str, parts: Sequence[_Rows], counts: Sequence[int]
    ) -> tuple[Rows, Rows | None]:
        """The logits and the taps of so many last rows of each part."""
        stops = itertools.accumulate(part.segment.count for part in parts)
        wanted = [r for stop, n in zip(stops, counts, strict=True) for r in range(stop - n, stop)]
        positions = [s.start + row for s, _, _ in parts for row in range(s.count)]
        coordinates = text_coordinates(positions)
        coordinates[:, 1] += not self._drafter.advances  # See gemma.py.
        batch = Batch(
            "decode",
            [part.segment for part in parts],
            np.array([token for part in parts for token in part.tokens], np.int32),
            coordinates,
            wanted=np.array(wanted, np.int32),
            graph=graph,
            inputs={
                name: HostRows(np.vstack([part.inputs[name] for part in parts]))
                for name in parts[0].inputs
            },
        )
        logits, taps = self._runner.forward(batch)
        assert logits is not None
        return logits, None if taps is None else taps.take(wanted)

    def _advancing(self, draft: _Draft) -> _Rows:
        """First the waiting rows, which the anchor completes and so commits. Then the whole draft
        each time: it is never committed, and a few rows cost no more than one."""
        slot, tokens = draft.chain.request.slot, draft.chain.tokens
        if not tokens:
            return self._waiting(draft.chain)
        stored = self._histories.by_slot[slot].stored
        segment = Segment(slot, stored, len(tokens), _chain_parents(len(tokens)))
        return _Rows(segment, tokens, {"state": np.stack(draft.states)})

    def _waiting(self, chain: Chain) -> _Rows:
        request, histories = chain.request, self._histories.by_slot
        history = histories[request.slot]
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
        segment = Segment(request.slot, history.stored, 1, _chain_parents(1))
        token = draft.chain.tokens[-1:] or [request.tokens[-1]]
        return _Rows(segment, token, {"state": state, "taps": history.taps})

    def _target_states(self, taps: Floats) -> Floats:
        last = taps[:, -len(self._norm_weight) :]
        squares = np.einsum("rw,rw->r", last, last)[:, None] / last.shape[1]
        return np.asarray(last / np.sqrt(squares + self._epsilon) * self._norm_weight, np.float32)


def _chain_name(depth: int) -> str:
    return f"chain of {depth}"


def _chain_parents(count: int) -> Ints:
    return np.arange(-1, count - 1, dtype=np.int32)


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
    reach, head = min(settings["spec_mtp_ctx"], target.context), drafter.head
    size = min(settings["spec_mtp_short_list"] or head.rows, head.rows)
    graphs = {"context": drafter.context, "whole": drafter.draft_graph(head)}
    listing, short_head, deepest = None, head.slice_rows(0, size), 1
    if "FeedBack" in context.ops and drafter.advances and size <= LONGEST_LIST:
        listing, deepest = Listing(head, drafter.table, size), max(1, min(depth, DEEPEST_CHAIN))
        short_head = listing.head
        for steps in range(1, deepest + 1):
            graphs[_chain_name(steps)] = drafter.chain_graph(listing.head, listing.table, steps)
    if short_head.rows < head.rows:
        graphs["short"] = drafter.draft_graph(short_head)
    rows = max(WAITING_ROWS + deepest - 1, depth)
    wanted_rows = target.slots * deepest
    limits = Limits(target.slots, target.context + rows, max(PREFILL_ROWS, rows), rows, wanted_rows)

    def open_(runner: Runner | None) -> Mtp:
        assert runner is not None
        histories, norm = Histories(runner, limits, reach), final_norm(context.target)
        lists = (
            DeviceList(listing, cast(WeightReloading, runner)) if listing else HostLists(head, size)
        )
        return Mtp(drafter, runner, histories, norm, lists, graphs, settings["spec_draft_temp"])

    return StrategyPlan(
        open_,
        Budget(depth),
        taps=drafter.taps,
        features=frozenset({TAPS}),
        program=Program(graphs, RecentCache(reach), limits),
        gives_distributions=True,
    )
