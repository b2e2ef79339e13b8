"""The reference's cache: which keys and values each row sees.

A slot keeps all of its exact keys, where a real backend keeps only a window. The window rule is
applied by index, and the rest serves to notice a page that holds some other sequence's tokens.
A sliding group keeps every page too, under the pool's ids, where a real backend has a ring.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from ..contracts.arrays import Floats
from ..contracts.batch import Segment
from ..contracts.codec import PAGE_TOKENS, SINK_TOKENS, PageFormat
from ..contracts.ops import Attention
from ..contracts.program import PagedCache, Program
from .reference_ops import floats
from .reference_rules import require


@attrs.frozen(eq=False)
class SlotState:
    """A sequence's committed state. It is never changed in place, so it is its own snapshot."""

    length: int = 0
    # By cache layer: [length, 2, kv_heads, head_dim], a key and then a value.
    entries: Mapping[int, Floats] = attrs.field(factory=dict)
    # By recurrent layer: the convolution's last inputs, and S.
    recurrent: Mapping[int, tuple[Floats, Floats]] = attrs.field(factory=dict)
    nbytes: int = 0  # What a real backend's snapshot would take.


@attrs.define(eq=False)
class Draft:
    """What each row of a segment would add to its slot."""

    segment: Segment
    before: SlotState
    entries: dict[int, Floats] = attrs.field(factory=dict)
    # By layer, then by row. Of a committed chain only the last row's state is kept.
    recurrent: dict[int, dict[int, tuple[Floats, Floats]]] = attrs.field(factory=dict)

    def paths(self) -> list[list[int]]:
        """For each row, the rows from row 0 down to it."""
        found = [[0]]
        for row in range(1, self.segment.count):
            found.append([*found[self.parent(row)], row])
        return found

    def parent(self, row: int) -> int:
        return row - 1 if self.segment.parents is None else int(self.segment.parents[row])

    def history(self, layer: int) -> Floats:
        return self.before.entries.get(layer, self.entries[layer][:0])

    def after(self, path: Sequence[int]) -> SlotState:
        entries = {
            layer: np.concatenate([self.history(layer), new[list(path)]])
            for layer, new in self.entries.items()
        }
        recurrent = {layer: states[path[-1]] for layer, states in self.recurrent.items()}
        return SlotState(self.before.length + len(path), entries, recurrent)


@attrs.frozen(eq=False)
class _Page:
    exact: Floats
    decoded: Floats


class Cache:
    def __init__(self, program: Program) -> None:
        self._cache = program.cache
        self._layers = len(program.cache_layers())
        self._pages: dict[tuple[int, int], _Page] = {}
        self.groups = {layer: group for group in program.cache_groups() for layer in group.layers}

    def store(self, draft: Draft, layer: int, entries: Floats) -> None:
        """Note a segment's keys and values, and seal the pages that it asks for."""
        draft.entries[layer] = entries
        segment, known = draft.segment, draft.history(layer)
        require(len(known) == segment.start, f"cache layer {layer} missed some committed rows")
        if not isinstance(self._cache, PagedCache):
            require(not segment.seal, "a RecentCache has no pages to seal")
            return
        if segment.parents is None:
            known = np.concatenate([known, entries])
        for number in segment.pages_to_seal(layer, self._layers):
            exact = known[number * PAGE_TOKENS : (number + 1) * PAGE_TOKENS].copy()
            require(len(exact) == PAGE_TOKENS, f"page {number} is sealed before it is committed")
            in_window = number >= self._cache.paged(segment.start - 1)
            require(in_window, f"page {number} is sealed after it has left the window")
            page = _Page(exact, self._decoded(layer, number, exact))
            self._pages[self._page_id(segment, number), layer] = page

    def _decoded(self, layer: int, number: int, exact: Floats) -> Floats:
        group, skip = self.groups[layer], SINK_TOKENS if number == 0 else 0
        keys = round_trip(group.keys.format, exact[:, 0], skip)
        return np.stack([keys, round_trip(group.values.format, exact[:, 1], skip)], axis=1)

    def visible(self, draft: Draft, op: Attention) -> Iterator[Floats]:
        """For each row of the segment, the entries that it attends to, in order."""
        segment, start = draft.segment, draft.segment.start
        paths = draft.paths()
        indices = start + np.array([len(path) - 1 for path in paths])
        known = np.concatenate([draft.history(op.layer), draft.entries[op.layer]])
        known_indices = np.concatenate([np.arange(start), indices])
        sealed = self._sealed(segment, op.layer, known, int(indices.max()))

        for path, index in zip(paths, indices, strict=True):
            rows = np.array(path) if op.causal else np.arange(segment.count)
            seen = np.concatenate([np.arange(start), start + rows])
            entries = known[seen]
            if isinstance(self._cache, PagedCache):
                window_start = PAGE_TOKENS * self._cache.paged(int(index))
                entries[SINK_TOKENS:window_start] = sealed[SINK_TOKENS:window_start]
                first = 0
            else:
                first = start - self._cache.tokens
            if op.window is not None:
                first = max(first, index - op.window + 1)
            yield entries[known_indices[seen] >= first] if first > 0 else entries

    def _sealed(self, segment: Segment, layer: int, known: Floats, last_index: int) -> Floats:
        """The decoded pages that the segment's deepest row reads."""
        decoded = [known[:0]]
        pages = self._cache.paged(last_index) if isinstance(self._cache, PagedCache) else 0
        committed = segment.start + (segment.count if segment.parents is None else 0)
        for number in range(pages):
            where = f"slot {segment.slot} reads page {number} of layer {layer}"
            require((number + 1) * PAGE_TOKENS <= committed, f"{where}, which is not committed")
            page = self._pages.get((self._page_id(segment, number), layer))
            require(page, f"{where}, which is not sealed")
            assert page
            exact = known[number * PAGE_TOKENS : (number + 1) * PAGE_TOKENS]
            require(np.array_equal(page.exact, exact), f"{where}, which holds other tokens")
            decoded.append(page.decoded)
        return np.concatenate(decoded)

    def _page_id(self, segment: Segment, number: int) -> int:
        assert isinstance(self._cache, PagedCache)
        ids = [] if segment.pages is None else segment.pages.tolist()
        require(number < len(ids), f"slot {segment.slot} gives no id for page {number}")
        require(0 <= ids[number] < self._cache.pages, f"page id {ids[number]} is out of the pool")
        return int(ids[number])


def round_trip(page_format: PageFormat, exact: Floats, skip: int) -> Floats:
    """[PAGE_TOKENS, heads, head_dim] values, as attention sees them once they are sealed."""
    heads = np.ascontiguousarray(exact.transpose(1, 0, 2))
    decoded = [page_format.decode(page_format.encode(head, skip)) for head in heads]
    return floats(np.stack(decoded, axis=1))
