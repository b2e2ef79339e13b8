"""Best-first growth. A node's score is the log-probability of the path down to it."""

from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf, log
from typing import NamedTuple

from bee_core.contracts.arrays import Ints
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Rows
from bee_core.contracts.strategy import Budget, Committed, Distributions, DraftRequest, Proposal

from .phrases import Pair, Phrases, Row

ANCHOR = -1
# An autoregressive drafter's rows assume its own chain, and seldom hold below another token.
OFF_CHAIN = log(0.1)


class Parent(NamedTuple):
    node: int
    score: float
    last_two: Pair  # Tokens, its own last.
    children: Row


def grow(
    chain: Sequence[int],
    distributions: Distributions,
    budget: Budget,
    top_k: int | None = None,
    context: Ints | Sequence[int] = (),
) -> Proposal:
    """`chain`, then the likeliest `budget.branches` nodes beside it, likeliest first."""
    rows = _rows(distributions, budget.depth, top_k)
    phrases = Phrases(() if distributions.conditional else context)
    chain = chain[: budget.depth]
    tokens, parents = list(chain), list(range(ANCHOR, len(chain) - 1))
    frontier: list[tuple[float, int, int, Parent]] = []

    def offer(parent: Parent, depth: int, rank: int) -> None:
        if rank < len(parent.children) and (score := parent.children[rank][0]) > -inf:
            heappush(frontier, (-parent.score - score, depth, rank, parent))

    def descend(node: int, score: float, last_two: Pair, depth: int) -> None:
        if depth < len(rows):
            offer(Parent(node, score, last_two, phrases.favour(rows[depth], last_two)), depth, 0)

    descend(ANCHOR, 0.0, phrases.last_two, 0)
    while frontier and len(tokens) < len(chain) + budget.branches:
        cost, depth, rank, parent = heappop(frontier)
        offer(parent, depth, rank + 1)
        token = parent.children[rank][1]
        last_two = (parent.last_two[1], token)
        if depth < len(chain) and parent.node == depth - 1 and token == chain[depth]:
            descend(depth, -cost, last_two, depth + 1)
            continue
        tokens.append(token)
        parents.append(parent.node)
        descend(len(tokens) - 1, -cost + OFF_CHAIN * distributions.conditional, last_two, depth + 1)
    return Proposal(tokens, parents)


def _rows(distributions: Distributions, depth: int, top_k: int | None) -> list[Row]:
    scores = distributions.log_probabilities[:depth, :top_k].tolist()
    candidates = distributions.tokens[:depth, :top_k].tolist()
    return [list(zip(*row, strict=True)) for row in zip(scores, candidates, strict=True)]


class DDTree:
    """Keeps no state: a tree comes from this step's distributions and the latest tokens."""

    def __init__(self, top_k: int | None) -> None:
        self._top_k = top_k

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        return [self._tree(request) if request.budget.branches else None for request in requests]

    def _tree(self, request: DraftRequest) -> Proposal | None:
        for earlier in request.earlier:
            if earlier.distributions is not None:
                chain = earlier.tokens if earlier.parents is None else ()
                return grow(
                    chain, earlier.distributions, request.budget, self._top_k, request.tokens
                )
        return None

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        pass

    def save(self, slot: int) -> None:
        return None

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        pass
