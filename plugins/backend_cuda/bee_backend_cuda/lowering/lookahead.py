"""Which weights each small kernel brings into the L2 cache: see kernels/lookahead.cuh."""

from __future__ import annotations

from ..cards import Card
from ..formats import blocks
from ..launches import Buffer, HostWork, Launch, Pointer, Work
from ..varying import varying

NO_LOOKAHEAD = ((None, 0), (None, 0))
LAUNCH_BYTES = 8 * 2**20
CACHE_SHARE = 0.4  # Of the L2 cache, for weights that have been fetched and not yet multiplied.
FETCHING_THREADS = 16384
MOST_ROWS = 16  # With more, the matmuls wait for arithmetic rather than for the memory.


def look_ahead(work: list[Work | HostWork], card: Card) -> list[Work | HostWork]:
    launches = [each for each in work if isinstance(each, Launch)]
    matrices = [matrix for launch in launches for matrix in launch.weights]
    budget = int(CACHE_SHARE * card.l2_bytes)
    fetched: dict[int, int] = {}  # Bytes, by place in `matrices`, of those not yet multiplied.
    upcoming, result = 0, []
    for each in work:
        if isinstance(each, Launch) and each.weights:
            upcoming += len(each.weights)
            fetched = {place: nbytes for place, nbytes in fetched.items() if place >= upcoming}
        if isinstance(each, Launch) and each.idle:
            allowed = min(LAUNCH_BYTES, budget - sum(fetched.values()))
            each = _fetching(each, _next_runs(matrices, upcoming, fetched, allowed))
        result.append(each)
    return result


def _next_runs(
    matrices: list[Buffer], place: int, fetched: dict[int, int], allowed: int
) -> list[tuple[Pointer, int]]:
    runs: list[tuple[Pointer, int]] = []
    while place < len(matrices) and allowed > 0 and len(runs) < 2:
        start = fetched.get(place, 0)
        if nbytes := min(allowed, matrices[place].nbytes - start):
            runs.append((matrices[place].at(start), nbytes))
            fetched[place], allowed = start + nbytes, allowed - nbytes
        place += 1
    return runs


def _fetching(launch: Launch, runs: list[tuple[Pointer, int]]) -> Launch:
    if not runs:
        return launch
    rows, columns = launch.grid
    depth = varying(_depth, rows, columns, launch.threads)
    ahead = (*runs, (None, 0))[:2]
    return launch._replace(grid=(rows, columns, depth), arguments=(*launch.arguments[:-1], ahead))


def _depth(rows: int, columns: int, threads: int) -> int:
    return 1 + blocks(FETCHING_THREADS, rows * columns * threads) if 0 < rows <= MOST_ROWS else 1
