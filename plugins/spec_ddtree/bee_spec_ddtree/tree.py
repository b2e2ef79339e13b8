"""Best-first growth. A node's score is the log-probability of the path down to it."""

from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf, log

from bee_core.contracts.arrays import Ints
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Rows
from bee_core.contracts.strategy import Budget, Committed, Distributions, DraftRequest, Proposal

ANCHOR = -1
# An autoregressive drafter's rows assume its own chain, and seldom hold below another token.
OFF_CHAIN = log(0.1)


def grow(
    chain: Sequence[int], distributions: Distributions, budget: Budget, top_k: int | None = None
) -> Proposal:
    """`chain`, then the likeliest `budget.branches` nodes beside it, likeliest first."""
    candidates = distributions.tokens[: budget.depth, :top_k].tolist()
    scores = distributions.log_probabilities[: budget.depth, :top_k].tolist()
    chain = chain[: budget.depth]
    tokens, parents = list(chain), list(range(ANCHOR, len(chain) - 1))
    frontier: list[tuple[float, int, int, int, float]] = []

    def offer(parent: int, depth: int, rank: int, above: float) -> None:
        if depth < len(scores) and rank < len(scores[depth]) and scores[depth][rank] > -inf:
            heappush(frontier, (-above - scores[depth][rank], depth, rank, parent, above))

    offer(ANCHOR, 0, 0, 0.0)
    while frontier and len(tokens) < len(chain) + budget.branches:
        cost, depth, rank, parent, above = heappop(frontier)
        token = candidates[depth][rank]
        offer(parent, depth, rank + 1, above)
        if depth < len(chain) and parent == depth - 1 and token == chain[depth]:
            offer(depth, depth + 1, 0, -cost)
            continue
        tokens.append(token)
        parents.append(parent)
        offer(len(tokens) - 1, depth + 1, 0, -cost + OFF_CHAIN * distributions.conditional)
    return Proposal(tokens, parents)


class DDTree:
    """Keeps no state: a tree comes from this step's distributions alone."""

    def __init__(self, top_k: int | None) -> None:
        self._top_k = top_k

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        return [self._tree(request) if request.budget.branches else None for request in requests]

    def _tree(self, request: DraftRequest) -> Proposal | None:
        for earlier in request.earlier:
            if earlier.distributions is not None:
                chain = earlier.tokens if earlier.parents is None else ()
                return grow(chain, earlier.distributions, request.budget, self._top_k)
        return None

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        pass

    def save(self, slot: int) -> None:
        return None

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        pass
