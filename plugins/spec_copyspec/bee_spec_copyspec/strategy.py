"""The strategy: one copier for each slot."""

from collections import defaultdict
from collections.abc import Sequence

from bee_core.contracts.arrays import Ints
from bee_core.contracts.backend import Snapshot
from bee_core.contracts.batch import Rows
from bee_core.contracts.strategy import Committed, DraftRequest, Proposal

from .copier import Copier


class CopySpec:
    """Reads tokens only when asked to draft, so plain steps cost nothing."""

    def __init__(self) -> None:
        self._copiers: defaultdict[int, Copier] = defaultdict(Copier)

    def observe(self, committed: Sequence[Committed], taps: Rows | None, prefill: bool) -> None:
        for run in committed:
            if run.start == 0:
                self._copiers.pop(run.slot, None)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal | None]:
        drafts = (
            self._copiers[request.slot].draft(request.tokens, request.budget.depth)
            for request in requests
        )
        return [Proposal(tokens) if tokens else None for tokens in drafts]

    def save(self, slot: int) -> None:
        return None

    def restore(self, slot: int, tokens: Ints, snapshot: Snapshot | None) -> None:
        self._copiers.pop(slot, None)
