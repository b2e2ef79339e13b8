"""Plan a program by lowering its graphs. Loading allocates exactly what this counts."""

from __future__ import annotations

from collections.abc import Sequence

from bee_core.contracts import ops
from bee_core.contracts.backend import Footprint, Memory
from bee_core.contracts.program import Program
from bee_core.contracts.weights import Weight

from .cards import LARGEST
from .launches import Fetch, HostWork, Launch, Module, Work
from .lowering import lower
from .lowering.context import Pass, Resources, most_rows
from .memory import total_bytes
from .rows import RANKING_BYTES
from .tables import GroupShape, Queries, Shape, Span
from .varying import Resolved
from .weights import WeightStore

# Once for a device: cuBLAS and its workspace, compiled kernels, graphs, and staging while loading.
RUNTIME_BYTES = 256 * 2**20
HOST_RUNTIME_BYTES = 512 * 2**20  # The driver, the libraries, and pinned memory for copies.

Lowered = dict[tuple[str, bool], list[Work | HostWork]]  # By graph, and whether it is prefill.


def plan(resources: Resources) -> Lowered:
    """The launches of every batch that can come. Making them requests all their memory."""
    return {
        (graph, prefill): lower(Pass(resources, graph, prefill))
        for graph in resources.program.graphs
        for prefill in (True, False)
    }


def modules(resources: Resources, lowered: Lowered) -> set[Module]:
    """Every variant of every kernel, so that no request waits for the compiler."""
    limits = resources.program.limits
    found: set[Module] = set()
    for (graph, prefill), work in lowered.items():
        choices = {launch.module for launch in work if isinstance(launch, Launch)}
        fetches = (fetch for fetch in work if isinstance(fetch, Fetch))
        choices |= {launch.module for fetch in fetches for launch in fetch.repacking}
        most = most_rows(limits, prefill)
        for rows in {*range(1, min(most, 32)), *range(32, most, 8), most}:
            groups = tuple(
                GroupShape(
                    Queries(most=s.queries(False, rows)), Queries(most=s.queries(True, rows))
                )
                for s in resources.splittings
            )
            wanted = Span(entries=min(rows, limits.wanted_rows))
            found.update(map(Resolved(Shape(graph, prefill, rows, wanted, groups)).of, choices))
    return found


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
        scratch = Memory(resources.snapshot_bytes, total_bytes(resources.scratch.buffers))
        if not found:
            scratch += Memory(HOST_RUNTIME_BYTES, RUNTIME_BYTES + 2 * RANKING_BYTES)
        found.append(
            Footprint(
                weights=Memory(sum(table.nbytes for table in own), store.nbytes - before),
                kv_cache=Memory(device=total_bytes(resources.cache_buffers)),
                recurrent_state=Memory(device=total_bytes(resources.recurrent_buffers)),
                scratch=scratch,
                snapshot=resources.snapshot_bytes,
                pageable=sum(table.nbytes for table in own if table.storage.mapped),
            )
        )
    return found
