"""What programs will take. Wired bytes count as the device's, and all others as the host's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from bee_core.contracts import ops
from bee_core.contracts.backend import Footprint, Memory
from bee_core.contracts.options import Settings
from bee_core.contracts.program import Program
from bee_core.contracts.weights import Weight

from . import host_experts
from .gpu import Buffer
from .lowering.graph import reserve
from .resources import Resources
from .weights import WeightStore


def footprints(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    store, found = WeightStore(), []
    counted: set[Weight] = set()
    for program in programs:
        before = _wired(store.buffers)
        resources = reserve(Resources(program, store, settings))
        cache, recurrent = resources.cache, resources.recurrent
        # The host looks tokens up in the file. If the head is the same tensor, that is wired.
        tables = {op.table for op in program.ops() if isinstance(op, ops.Embed)} - counted
        counted |= tables
        on_host = [t for t in tables if t not in store.matrices or not t.storage.mapped]
        footprint = Footprint(
            weights=Memory(sum(t.nbytes for t in on_host), _wired(store.buffers) - before),
            kv_cache=Memory(device=_wired(cache.buffers) if cache else 0),
            recurrent_state=Memory(device=recurrent.buffer.wired_bytes if recurrent else 0),
            scratch=Memory(device=_wired(resources.scratch.buffers)),
            snapshot=sum(state.snapshot_bytes for state in (cache, recurrent) if state),
            pageable=sum(table.nbytes for table in on_host if table.storage.mapped),
        )
        if resources.host_experts:
            footprint = _with_host_experts(footprint, resources.host_experts, settings)
        found.append(footprint)
    return found


def _wired(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.wired_bytes for buffer in buffers)


def _with_host_experts(own: Footprint, plan: host_experts.Plan, settings: Settings) -> Footprint:
    (host,) = host_experts.backend().size([plan.program], settings)
    note = (
        f"The routed experts ({plan.nbytes / 2**30:.2f} GiB) run on the CPU, and the rest on the "
        "GPU. --metal-experts chooses."
    )
    return attrs.evolve(
        own,
        weights=own.weights + host.weights,
        scratch=own.scratch + host.scratch,
        pageable=own.pageable + host.pageable,
        notes=(note,),
    )
