"""What programs will take. Wired bytes count as the device's, and all others as the host's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from bee_core.contracts import ops
from bee_core.contracts.backend import Footprint, Memory
from bee_core.contracts.options import Settings
from bee_core.contracts.program import Program
from bee_core.contracts.weights import Weight

from .gpu import Buffer
from .lowering.graph import reserve
from .resources import Resources
from .weights import WeightStore

ON_HOST = "Some matmuls run on the CPU, unwired. For routed experts, --metal-experts chooses."


def footprints(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    store, found = WeightStore(), []
    counted: set[Weight] = set()
    for program in programs:
        before = _wired(store.buffers)
        resources = reserve(Resources(program, store))
        caches, recurrent = resources.caches.values(), resources.recurrent
        # The host looks tokens up in the file. If the head is the same tensor, that is wired.
        tables = {op.table for op in program.ops() if isinstance(op, ops.Embed)} - counted
        counted |= tables
        on_host = [t for t in tables if t not in store.matrices or not t.storage.mapped]
        footprint = Footprint(
            weights=Memory(sum(t.nbytes for t in on_host), _wired(store.buffers) - before),
            kv_cache=Memory(device=sum(_wired(cache.buffers) for cache in caches)),
            recurrent_state=Memory(device=_wired(recurrent.buffers) if recurrent else 0),
            scratch=Memory(device=_wired(resources.scratch.buffers)),
            snapshot=sum(state.snapshot_bytes for state in resources.states),
            notes=(ON_HOST,) if any(isinstance(op, ops.Offload) for op in program.ops()) else (),
            pageable=sum(table.nbytes for table in on_host if table.storage.mapped),
        )
        found.append(footprint)
    return found


def _wired(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.wired_bytes for buffer in buffers)
