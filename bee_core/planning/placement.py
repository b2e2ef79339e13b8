"""Which ops run on the host rather than the device, and the stages that this cuts a graph into.

The host may run the first layers whole, with their cache: that stage feeds the device's inputs.
It may also run matmuls anywhere, which the device's graph then reaches through Offload ops.
Any number of values cross between stages. A host stage gives its values out as taps.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Literal

import attrs

from ..contracts.backend import Backend
from ..contracts.model import Model
from ..contracts.ops import (
    SPLIT_EXPERTS,
    Attention,
    DeltaRule,
    Experts,
    FeedForward,
    Graph,
    Input,
    MatMul,
    Norm,
    Offload,
    Op,
    StoreKeys,
    Tap,
    Value,
)
from ..contracts.options import Settings
from ..contracts.program import Limits, PagedCache, Program, RecentCache
from ..contracts.weights import Weight
from .split_experts import Slots, mlp_weights, split

Role = Literal["first", "main", "offloaded"]
# The cache for some ops on a backend, given the model's number for each of their cache layers.
CacheMaker = Callable[[Sequence[Op], Backend, Sequence[int]], PagedCache | RecentCache]


@attrs.frozen(eq=False)
class Stage:
    role: Role
    backend: Backend
    program: Program
    layers: tuple[int, ...] = ()  # The model's number for each of the program's cache layers.
    handed_over: tuple[Value, ...] = ()  # By the first stage, as its last taps.
    cached: tuple[tuple[Experts, Slots], ...] = ()  # Offloaded, but partly on the device too.


@attrs.frozen(eq=False)
class Placement:
    device: Backend
    host: Backend
    last_of_first: Op | None = None  # The host runs everything up to this op.
    offloaded: frozenset[Op] = frozenset()
    slots: Mapping[Weight, Slots] = attrs.Factory(dict)  # Of experts that are split, by `_key`.

    @classmethod
    def choose(cls, model: Model, settings: Settings, device: Backend, host: Backend) -> Placement:
        if device is host:
            return cls(device, host)
        layers, count = model.layer_outputs, settings["gpu_layers"]
        on_host = len(layers) - count if isinstance(count, int) and count >= 0 else 0
        ends = [op for op in model.graph.ops if any(value in layers for value in op.writes())]
        whole = on_host > 0 and not (settings["op_offload"] and can_stream(device))
        last = ends[on_host - 1] if whole else None
        offloaded = list(_offloaded(model, settings, device, 0 if whole else on_host))
        slots = {}
        if all(SPLIT_EXPERTS in backend.features for backend in (device, host)):
            later = set(model.graph.ops[model.graph.ops.index(last) + 1 if last else 0 :])
            experts = [op for op in offloaded if isinstance(op, Experts) and op in later]
            slots = _slots(experts, settings["moe_cache_mib"])
        return cls(device, host, last, frozenset(offloaded), slots)

    def alike(self, model: Model, settings: Settings) -> Placement:
        """For another graph on the same weights."""
        return attrs.evolve(self.choose(model, settings, self.device, self.host), slots=self.slots)

    @property
    def cache_slots(self) -> int:
        """In each layer."""
        return max((slots.count for slots in self.slots.values()), default=0)

    def stages(self, graph: Graph, limits: Limits, cache: CacheMaker) -> list[Stage]:
        """The device's stage is the last."""

        def stage(role: Role, on: Backend, ops: Sequence[Op], result: Value | None) -> Stage:
            layers = tuple(sorted({op.layer for op in ops if isinstance(op, StoreKeys)}))
            own = Graph(_renumbered(ops), result)
            return Stage(
                role, on, Program({"main": own}, cache(own.ops, on, layers), limits), layers
            )

        cut = graph.ops.index(self.last_of_first) + 1 if self.last_of_first else 0
        first, rest = graph.ops[:cut], _storing_their_own(graph.ops[cut:])
        stages = []
        if first:
            crossing = _crossing(first, rest, graph.result)
            lower = stage("first", self.host, [*first, *_taps(crossing)], None)
            stages.append(attrs.evolve(lower, handed_over=crossing))
            rest = [*_inputs(crossing), *rest]
        rest, on_host, cached = self._split_experts(rest)
        main, offloaded = _offload(rest, on_host, graph.result)
        if offloaded:
            # These ops are row-wise, so one segment serves for all the sequences of a batch.
            rows = Limits(1, limits.rows, limits.rows, limits.rows, limits.rows)
            program = Program(offloaded, RecentCache(0), rows)
            stages.append(Stage("offloaded", self.host, program, cached=tuple(cached)))
        return [*stages, stage("main", self.device, main, graph.result)]

    def _split_experts(
        self, ops: Sequence[Op]
    ) -> tuple[list[Op], set[Op], list[tuple[Experts, Slots]]]:
        """The new ops, those of them that the host runs, and those that have a cache."""
        new: list[Op] = []
        on_host, cached = set(self.offloaded), []
        for op in ops:
            if not isinstance(op, Experts) or not (slots := self.slots.get(_key(op))):
                new.append(op)
                continue
            parts = split(op, slots)
            new += [*parts.before, parts.on_host, *parts.after]
            on_host.add(parts.on_host)
            if slots.count:
                cached.append((parts.on_host, slots))
        return new, on_host, cached


def can_stream(device: Backend) -> bool:
    """Whether prefill gains if a layer that the host runs keeps its cache on the device."""
    return device.discrete and "Offload" in device.ops


def _key(op: Experts) -> Weight:
    return op.experts.up.weight


def _slots(layers: Sequence[Experts], mib: int | str) -> dict[Weight, Slots]:
    if not layers:
        return {}
    one_of_each = sum(w.nbytes // op.count for op in layers for w in mlp_weights(op.experts))
    count = 0 if isinstance(mib, str) else (mib << 20) // one_of_each
    return {_key(op): Slots(op, min(count, op.count)) for op in layers}


def _offload(
    ops: Sequence[Op], offloaded: Set[Op], result: Value | None
) -> tuple[list[Op], dict[str, Graph]]:
    main: list[Op] = []
    graphs: dict[str, Graph] = {}
    done = 0
    for on_host, neighbours in itertools.groupby(ops, offloaded.__contains__):
        run = list(neighbours)
        done += len(run)
        if not on_host:
            main += run
            continue
        inputs, outputs = _crossing(ops[: done - len(run)], run), _crossing(run, ops[done:], result)
        name = f"stage {len(graphs)}"
        graphs[name] = Graph((*_inputs(inputs), *run, *_taps(outputs)))
        main.append(Offload(name=name, inputs=inputs, out=outputs, ops=run))
    return main, graphs


def _offloaded(model: Model, settings: Settings, device: Backend, host_layers: int) -> Iterator[Op]:
    expert_layers = len(model.layer_outputs) if settings["cpu_moe"] else settings["n_cpu_moe"]
    left = device.leaves_to_host(model.graph, settings)
    layer, on_host = 0, False
    for op in model.graph.ops:
        if isinstance(op, MatMul | FeedForward | Experts):
            by_default = op in left or (isinstance(op, Experts) and layer < expert_layers)
            override = _override(op, settings["override_tensor"])
            on_host = by_default or layer < host_layers if override is None else override == "CPU"
        else:  # A norm between two matmuls is not worth a trip to the device.
            on_host &= isinstance(op, Norm) and layer < host_layers
        if on_host:
            yield op
        layer += any(value in model.layer_outputs for value in op.writes())


def _override(op: Op, rules: Sequence[Sequence[tuple[str, str]]]) -> str | None:
    """Where the first pattern found in the name of one of its matrices sends an op."""
    names = [weight.name for weight in op.weights() if len(weight.shape) > 1]
    for pattern, place in itertools.chain.from_iterable(rules):
        if any(re.search(pattern, name) for name in names):
            return place
    return None


def _crossing(
    earlier: Sequence[Op], later: Sequence[Op], result: Value | None = None
) -> tuple[Value, ...]:
    read = {result, *(value for op in later for value in op.reads())}
    return tuple(value for op in earlier for value in op.writes() if value in read)


def _inputs(values: Sequence[Value]) -> list[Op]:
    return [Input(name=str(number), out=value) for number, value in enumerate(values)]


def _taps(values: Sequence[Value]) -> list[Op]:
    return [Tap(x=value) for value in values]


def _storing_their_own(ops: Sequence[Op]) -> list[Op]:
    """A layer that is shared across the cut is stored on both sides of it."""
    stored, own = set(), []
    for op in ops:
        if isinstance(op, Attention) and not op.store and op.layer not in stored:
            op = attrs.evolve(op, store=True)
        if isinstance(op, StoreKeys):
            stored.add(op.layer)
        own.append(op)
    return own


def _renumbered(ops: Sequence[Op]) -> tuple[Op, ...]:
    cached = sorted({op.layer for op in ops if isinstance(op, StoreKeys)})
    recurrent = sorted({op.layer for op in ops if isinstance(op, DeltaRule)})

    def renumber(op: Op) -> Op:
        if not isinstance(op, StoreKeys | DeltaRule):
            return op
        layer = (cached if isinstance(op, StoreKeys) else recurrent).index(op.layer)
        return op if layer == op.layer else attrs.evolve(op, layer=layer)

    return tuple(map(renumber, ops))
