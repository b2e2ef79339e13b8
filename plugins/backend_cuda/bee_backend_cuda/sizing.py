"""Plan a program by lowering its largest batches. Loading allocates exactly what this counts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bee_core.contracts import ops
from bee_core.contracts.backend import Footprint, Memory
from bee_core.contracts.program import Program
from bee_core.contracts.weights import Weight

from .cards import LARGEST
from .launches import Buffer, Launch, Module
from .lowering import lower
from .lowering.context import Pass, Resources
from .memory import total_bytes
from .rows import RANKING_BYTES
from .tables import Shape
from .weights import WeightStore

# Once for a device: cuBLAS and its workspace, compiled kernels, graphs, and staging while loading.
RUNTIME_BYTES = 256 * 2**20
HOST_RUNTIME_BYTES = 512 * 2**20  # The driver and the libraries.
# Between them, these batches meet the variants of every kernel.
VARIED_ROWS = (1, 2, 4, 8, 16, 24, 32)


def plan(resources: Resources, *, every_kernel: bool = False) -> set[Module]:
    """Make every request for memory that a pass can make. Returns the modules that were met."""
    modules: set[Module] = set()
    for shape in _shapes(resources, every_kernel):
        work = lower(Pass(resources, shape))
        modules.update(launch.module for launch in work if isinstance(launch, Launch))
    resources.scratch.planned = True
    return modules


def _shapes(resources: Resources, every_kernel: bool) -> Iterator[Shape]:
    limits, splitting = resources.program.limits, resources.splitting
    most = limits.slots * limits.draft_rows
    narrower = [rows for rows in VARIED_ROWS if rows < most and every_kernel]
    seals = int(resources.cache is not None and resources.cache.paged is not None)
    for graph in resources.program.graphs:
        for prefill, rows in (
            (True, limits.prefill_rows),
            *((False, n) for n in (most, *narrower)),
        ):
            longest = rows if prefill else min(rows, limits.draft_rows)
            queries = splitting.queries(longest) if splitting else 0
            wanted = min(rows, limits.wanted_rows)
            yield Shape(graph, prefill, rows, wanted, queries=queries, seals=seals)


def state_buffers(resources: Resources) -> tuple[list[Buffer], list[Buffer]]:
    """Those of the KV cache, and those of the recurrent layers."""
    cache, recurrent = resources.cache, resources.recurrent
    return (
        [cache.window_buffer, cache.pages_buffer] if cache else [],
        [recurrent.buffer, recurrent.tape] if recurrent else [],
    )


def footprints(programs: Sequence[Program]) -> list[Footprint]:
    store = WeightStore()
    tables: set[Weight] = set()
    found: list[Footprint] = []
    for program in programs:
        before = store.nbytes
        resources = Resources(program, store, LARGEST)
        plan(resources)
        # An embedding table stays where it is: a pass sends only the rows that it needs.
        own = {op.table for op in program.ops() if isinstance(op, ops.Embed)} - tables
        tables |= own
        cache, recurrent = state_buffers(resources)
        scratch = Memory(device=total_bytes(resources.scratch.buffers))
        if not found:
            scratch += Memory(HOST_RUNTIME_BYTES, RUNTIME_BYTES + 2 * RANKING_BYTES)
        snapshot = resources.recurrent.slot_bytes if resources.recurrent else 0
        snapshot += resources.cache.snapshot_bytes(program.limits.context) if resources.cache else 0
        found.append(
            Footprint(
                weights=Memory(sum(table.nbytes for table in own), store.nbytes - before),
                kv_cache=Memory(device=total_bytes(cache)),
                recurrent_state=Memory(device=total_bytes(recurrent)),
                scratch=scratch,
                snapshot=snapshot,
                pageable=sum(table.nbytes for table in own if table.storage.mapped),
            )
        )
    return found
