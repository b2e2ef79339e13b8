"""`REFERENCE`: a whole backend in NumPy, which judges the others and whoever calls them.

It raises `ContractError` when a caller breaks a rule, and fills an output with NaN once it has
expired. This module is also a plugin that offers the backend under the name "reference".
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from ..contracts import ops
from ..contracts.arrays import Floats
from ..contracts.backend import (
    CACHE_GROUPS,
    EXACT_PREFILL,
    REFERENCE_CODECS,
    SHARED_PREFILL,
    TAPS,
    TREES,
    Backend,
    Footprint,
    Memory,
    Probe,
    Snapshot,
)
from ..contracts.batch import Batch, Output, Segment
from ..contracts.codec import PAGE_TOKENS, SINK_TOKENS
from ..contracts.options import Settings
from ..contracts.program import CacheGroup, PagedCache, Program, RecentCache
from ..contracts.weights import Weight
from ..hookspecs import hookimpl
from ..host_rows import HostRows
from . import reference_ops as arithmetic
from .random_weights import WEIGHT_TYPES, decoded
from .reference_cache import Cache, Draft, SlotState
from .reference_ops import Values
from .reference_rules import check_batch, check_path, check_program, check_slot, require

BEE_CONTRACT = 2


class ReferenceRunner:
    def __init__(
        self, program: Program, values: Values, forget: Callable[[], None] = lambda: None
    ) -> None:
        """`forget` empties any cache behind `values`."""
        check_program(program)
        self._program = program
        self._values, self._forget = values, forget
        self._cache = Cache(program)
        self._slots: dict[int, SlotState] = {}
        self._drafts: dict[int, Draft] = {}
        self._lent: list[Floats] = []
        self._closed = False

    def forward(self, batch: Batch) -> Output:
        require(not self._closed, "the runner is closed")
        check_batch(self._program, batch)
        drafts = [self._begin(segment) for segment in batch.segments]
        with np.errstate(all="ignore"):  # Infinities and NaN are data here.
            result, taps = _Pass(self._program, batch, drafts, self._cache, self._values).run()

        self._drafts = {}
        for draft in drafts:
            segment = draft.segment
            if segment.parents is None:
                self._slots[segment.slot] = draft.after(range(segment.count))
            else:
                self._slots[segment.slot] = draft.before
                self._drafts[segment.slot] = draft
        for expired in self._lent:
            expired.fill(np.nan)
        self._lent = []
        return Output(self._lend(result), self._lend(taps))

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        for slot, path in paths.items():
            require(slot in self._drafts, f"slot {slot} has no draft to commit")
            draft = self._drafts.pop(slot)
            check_path(draft.segment, path)
            self._slots[slot] = draft.after(path)

    def save(self, slot: int, length: int) -> Snapshot:
        return attrs.evolve(self._state(slot, length), nbytes=sum(_slot_bytes(self._program)))

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        check_slot(slot, self._program.limits)
        assert isinstance(snapshot, SlotState)
        self._slots[slot] = snapshot
        self._drafts.pop(slot, None)

    def reload(self, weight: Weight, rows: range) -> None:
        self._forget()

    def close(self) -> None:
        self._closed = True
        self._slots, self._drafts, self._cache = {}, {}, Cache(self._program)

    def _state(self, slot: int, length: int) -> SlotState:
        check_slot(slot, self._program.limits)
        state = self._slots.get(slot, SlotState()) if length else SlotState()
        require(state.length == length, f"slot {slot} holds {state.length} tokens, not {length}")
        return state

    def _begin(self, segment: Segment) -> Draft:
        parents = None if segment.parents is None else segment.parents.copy()
        before = self._slots.get(segment.slot, SlotState())
        cache, start = self._program.cache, segment.start
        lost_nothing = isinstance(cache, RecentCache) and before.length <= cache.tokens
        if 0 < start < before.length and lost_nothing and not before.recurrent:
            before = SlotState(start, {layer: old[:start] for layer, old in before.entries.items()})
        else:
            before = self._state(segment.slot, start)
        return Draft(attrs.evolve(segment, parents=parents), before)

    def _lend(self, values: Floats | None) -> HostRows | None:
        if values is None:
            return None
        self._lent.append(np.array(values, np.float32, order="C"))
        return HostRows(self._lent[-1])


@attrs.frozen(eq=False)
class _Pass:
    """One batch going through one graph."""

    program: Program
    batch: Batch
    drafts: list[Draft]
    cache: Cache
    values: Values
    computed: dict[ops.Value, Floats] = attrs.field(factory=dict)

    def run(self) -> tuple[Floats | None, Floats | None]:
        graph = self.program.graphs[self.batch.graph]
        for op in graph.ops:
            outputs = self._outputs(op)
            if residual := getattr(op, "residual", None):
                outputs = [outputs[0] + self.computed[residual]]
            self.computed.update(zip(op.writes(), outputs, strict=True))
        taps = [self.computed[op.x] for op in graph.ops if isinstance(op, ops.Tap)]
        result = self.computed[graph.result] if graph.result else None
        return result, np.concatenate(taps, axis=1) if taps else None

    def _outputs(self, op: ops.Op) -> list[Floats]:
        get, values = self.computed, self.values
        match op:
            case ops.Input():
                return [np.array(self.batch.inputs[op.name].numpy(), np.float32)]
            case ops.Embed():
                rows, pictured = values(op.table)[self.batch.tokens], self.batch.tokens == -1
                if op.placeholder is not None:
                    rows[pictured] = values(op.table)[op.placeholder]
                elif self.batch.embeddings is not None:
                    rows[pictured] = self.batch.embeddings
                return [rows]
            case ops.Elementwise():
                return [arithmetic.elementwise(op, get[op.x], self._operand(op.y))]
            case ops.HadamardTransform():
                return [arithmetic.hadamard(op, get[op.x])]
            case ops.Convolve():
                runs = ((get[op.x][rows], get[op.dynamic][rows]) for _, rows in self._segments())
                return [np.vstack([arithmetic.convolve(op, *run, values) for run in runs])]
            case ops.FeedBack():
                follows, before = self.batch.tokens[:, None] < 0, np.arange(len(get[op.state])) - 1
                fed = values(op.table)[get[op.logits].argmax(axis=1)], get[op.state]
                pairs = zip(fed, op.given, strict=True)
                return [np.where(follows, new[before], get[given]) for new, given in pairs]
            case ops.Offload():
                assert self.batch.offload
                outputs = self.batch.offload(op.name, [get[value] for value in op.inputs])
                return [np.array(rows) for rows in outputs]
            case ops.Norm():
                return [arithmetic.norm(op, get[op.x], values)]
            case ops.MatMul():
                return [arithmetic.linear(linear, get[op.x], values) for linear in op.linears]
            case ops.FeedForward():
                return [arithmetic.mlp(op.mlp, get[op.x], values)]
            case ops.Experts():
                routed = op.router if isinstance(op.router, ops.Value) else op.router_x or op.x
                return [arithmetic.experts(op, get[op.x], get[routed], values)]
            case ops.Attention():
                if op.store:
                    self._store_keys(op)
                return [self._attention(op)]
            case ops.StoreKeys():
                self._store_keys(op)
                return []
            case ops.DeltaRule():
                return [self._delta_rule(op)]
            case ops.Tap():
                return []
            case ops.Select():
                return [get[op.x][self.batch.wanted]]
            case ops.Custom():
                return [arithmetic.floats(op.reference(*(get[value] for value in op.inputs)))]
        raise NotImplementedError(op.kind)

    def _operand(self, operand: ops.Value | Weight | float) -> Floats:
        if isinstance(operand, ops.Value):
            return self.computed[operand]
        return arithmetic.floats(self.values(operand) if isinstance(operand, Weight) else operand)

    def _segments(self) -> Iterator[tuple[Draft, slice]]:
        first = 0
        for draft in self.drafts:
            yield draft, slice(first, first + draft.segment.count)
            first += draft.segment.count

    def _heads(self, value: ops.Value, size: int) -> Floats:
        return self.computed[value].reshape(-1, value.width // size, size)

    def _position(self, op: ops.StoreKeys, heads: Floats, norm: Weight | None) -> Floats:
        if norm:
            heads = arithmetic.rms_norm(heads, self.values(norm), op.epsilon)
        return arithmetic.rotate(op.rope, heads, self.batch.coordinates) if op.rope else heads

    def _store_keys(self, op: ops.StoreKeys) -> None:
        keys = self._position(op, self._heads(op.k, op.head_dim), op.key_norm)
        values = self._heads(op.v, op.head_dim)
        if op.value_norm:
            values = arithmetic.rms_norm(values, np.ones(op.head_dim, np.float32), op.epsilon)
        if group := self.cache.groups.get(op.layer):
            keys = keys * _key_scales(group, op)
            keys = arithmetic.change_basis(group.keys.format.basis, keys)
            values = arithmetic.change_basis(group.values.format.basis, values)
        entries = arithmetic.to_half(np.stack([keys, values], axis=1))
        for draft, rows in self._segments():
            self.cache.store(draft, op.layer, entries[rows])

    def _attention(self, op: ops.Attention) -> Floats:
        both = self._heads(op.q, op.q.width // op.heads)
        queries = self._position(op, both[..., : op.head_dim], op.query_norm)
        if factor := op.position_scale:
            intervals = self.batch.coordinates[:, :1, None] // factor.interval
            queries = queries * arithmetic.floats(1 + factor.strength * np.log1p(intervals))
        if group := self.cache.groups.get(op.layer):
            queries = queries / _key_scales(group, op).repeat(op.heads // op.kv_heads, 0)
            queries = arithmetic.change_basis(group.keys.format.basis, queries)
        sinks = self.values(op.sink_logits) if op.sink_logits else None
        visible = (entries for draft in self.drafts for entries in self.cache.visible(draft, op))
        out = np.stack(
            [
                arithmetic.attend(query, entries[:, 0], entries[:, 1], op.scale, sinks)
                for query, entries in zip(queries, visible, strict=True)
            ]
        )
        if group:
            out = arithmetic.change_basis(group.values.format.basis, out, back=True)
        if op.gated:
            out = out * arithmetic.sigmoid(both[..., op.head_dim :])
        return out.reshape(len(out), -1)

    def _delta_rule(self, op: ops.DeltaRule) -> Floats:
        empty = (
            np.zeros((op.convolution.columns - 1, op.qkv.width), np.float32),
            np.zeros((op.value_heads, op.key_dim, op.value_dim), np.float32),
        )
        outputs = []
        for draft, rows in self._segments():
            qkv, beta, alpha = (self.computed[value][rows] for value in (op.qkv, op.beta, op.alpha))
            states = draft.recurrent[op.layer] = {-1: draft.before.recurrent.get(op.layer, empty)}
            for row in range(len(qkv)):
                chained = draft.segment.parents is None
                history, state = states.pop(row - 1) if chained else states[draft.parent(row)]
                recent = np.vstack([history, qkv[row]])
                out, state = arithmetic.delta_step(
                    op, recent, state, beta[row], alpha[row], self.values
                )
                states[row] = recent[1:], state
                outputs.append(out)
        normed = arithmetic.rms_norm(np.stack(outputs), self.values(op.norm), op.epsilon)
        return normed.reshape(len(normed), -1) * arithmetic.silu(self.computed[op.z])


def _key_scales(group: CacheGroup, op: ops.StoreKeys) -> Floats:
    if group.key_scales is None:
        return np.ones((op.kv_heads, op.head_dim), np.float32)
    return arithmetic.floats(group.key_scales[group.layers.index(op.layer)])


class ReferenceDevice:
    description = "NumPy reference"

    def __init__(self) -> None:
        self._values = functools.cache(decoded)

    def load(self, program: Program) -> ReferenceRunner:
        return ReferenceRunner(program, self._values, self._values.cache_clear)

    def close(self) -> None:
        self._values.cache_clear()


def _slot_bytes(program: Program) -> tuple[int, int]:
    """One slot's window and recurrent state, as a frugal native backend would hold them."""
    cache = program.cache
    tokens = (
        SINK_TOKENS + cache.tail + PAGE_TOKENS if isinstance(cache, PagedCache) else cache.tokens
    )
    window = sum(tokens * 2 * (op.k.width + op.v.width) for op in program.cache_layers())
    recurrent = sum(
        4 * (op.key_dim * op.out.width + (op.convolution.columns - 1) * op.qkv.width)
        for op in program.recurrent_layers()
    )
    return window, recurrent


def _size(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    """Nominal sizes, so that planning can be tested. NumPy's own use is far higher."""
    footprints = []
    counted: set[Weight] = set()
    for program in programs:
        weights = set(program.weights()) - counted
        counted |= weights
        limits, (window, recurrent) = program.limits, _slot_bytes(program)
        pages = program.cache.pages if isinstance(program.cache, PagedCache) else 0
        widest = max(value.width for op in program.ops() for value in op.writes())
        footprint = Footprint(
            weights=Memory(sum(weight.nbytes for weight in weights)),
            kv_cache=Memory(pages * program.page_bytes() + limits.slots * window),
            recurrent_state=Memory(limits.slots * recurrent),
            scratch=Memory(4 * limits.rows * widest),
            snapshot=window + recurrent,
        )
        footprints.append(footprint)
    return footprints


REFERENCE = Backend(
    name="reference",
    priority=-100,
    ops=frozenset(kind.__name__ for kind in (*ops.Op.__subclasses__(), ops.Attention)),
    weight_types=frozenset(WEIGHT_TYPES),
    features=frozenset(
        {
            TREES,
            TAPS,
            REFERENCE_CODECS,
            CACHE_GROUPS,
            *ops.NEEDS_OF_CONTRACT_2,
            ops.SPLIT_EXPERTS,
            EXACT_PREFILL,
            SHARED_PREFILL,
        }
    ),
    probe=lambda settings: Probe(ReferenceDevice.description, available=True),
    size=_size,
    open=lambda settings: ReferenceDevice(),
)


@hookimpl
def bee_backends() -> list[Backend]:
    return [REFERENCE]
