"""The tower's program, and running it: from a view's pixels to patches, and on to embeddings.

Patches run in merge order: each square that becomes a token is consecutive. Merging is then a
mere reshape of the first graph's result, which the second graph projects.

The tower is also there in parts of half a layer, so that other requests advance between them.
"""

from __future__ import annotations

import functools
from collections.abc import Generator

import attrs
import numpy as np

from bee_core.contracts.arrays import Floats
from bee_core.contracts.backend import Runner
from bee_core.contracts.batch import Batch, Output, Segment
from bee_core.contracts.ops import Graph, Input, Norm, Op, Value
from bee_core.contracts.program import Limits, Program, RecentCache
from bee_core.host_rows import HostRows
from bee_core.models.builder import GraphBuilder

from .family import Family
from .projector import CHANNELS


def describe(family: Family) -> Program:
    projector, tokens = family.projector, family.most_view_tokens
    patches = tokens * family.merge**2
    limits = Limits(1, context=patches, prefill_rows=patches, draft_rows=1, wanted_rows=tokens)
    merger = GraphBuilder(projector.epsilon)
    merged = merger.input("merged", (1 + len(family.tapped)) * projector.width * family.merge**2)
    # Selecting every row lets the backend size what follows by tokens rather than by patches.
    projected = family.project(merger, merger.select(merged))
    tower = family.tower()
    graphs = {"tower": tower, "merger": merger.finish(projected), **_parts(tower)}
    return Program(graphs, RecentCache(0), limits)


def _parts(tower: Graph) -> dict[str, Graph]:
    """Cut before each norm at which the residual stream is all that is still needed."""
    last_read = {value: place for place, op in enumerate(tower.ops) for value in op.reads()}
    parts, part, written = [], list[Op](), list[Value]()
    # One value for every part's input, since a backend may keep a buffer for each.
    assert tower.result is not None
    stream, cut = Value(tower.result.width), None
    for place, op in enumerate(tower.ops):
        written = [value for value in written if last_read.get(value, -1) >= place]
        if isinstance(op, Norm) and written == [op.x]:
            parts.append(Graph(tuple(part), op.x))
            part, cut = [Input(name="stream", out=stream)], op.x
        fields = attrs.asdict(op, recurse=False).items()
        part.append(
            attrs.evolve(op, **{name: stream for name, each in fields if cut and each is cut})
        )
        written += op.writes()
    parts.append(Graph(tuple(part), tower.result))
    return {f"part {number}": graph for number, graph in enumerate(parts)}


class Tower:
    """Runs the program of `describe`, one view at a time."""

    def __init__(self, family: Family, runner: Runner) -> None:
        self._projector, self._merge, self._runner = family.projector, family.merge, runner
        self._family = family
        self._parts = list(_parts(family.tower()))
        self._positions = functools.lru_cache(1)(self._ordered_positions)

    def encode(self, view: np.ndarray) -> Generator[None, None, Floats]:
        """From bytes [height, width, channel] to a row for each token, with pauses."""
        rows, columns = (side // self._projector.patch for side in view.shape[:2])
        grid = self._in_merge_order(
            np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0)
        )
        positions = self._positions(rows, columns)
        outputs = yield from self._layers(grid, pixels=self.patches(view), positions=positions)
        tokens = len(grid) // self._merge**2
        merged = np.hstack([patches.reshape(tokens, -1) for patches in outputs])
        embeddings = self._run("merger", grid[:tokens], merged=merged).result
        assert embeddings is not None
        return embeddings.numpy().copy()

    def _layers(self, grid: np.ndarray, **inputs: Floats) -> Generator[None, None, list[Floats]]:
        """The last layer's output, and then those of the tapped layers."""
        stream, _ = self._run(self._parts[0], grid, **inputs)
        if not isinstance(stream, HostRows):  # A card is done sooner than it copies every part out.
            stream, taps = self._run("tower", grid, **inputs)
            assert stream is not None
            return [
                stream.numpy(),
                *(np.hsplit(taps.numpy(), len(self._family.tapped)) if taps else []),
            ]
        tapped = []
        for part in self._parts[1:]:
            kept = stream.numpy().copy()  # Another image may use the runner during the pause.
            yield
            stream, taps = self._run(part, grid, stream=kept)
            assert stream is not None
            if taps:
                tapped.append(taps.numpy().copy())
        return [stream.numpy(), *tapped]

    def patches(self, view: np.ndarray) -> Floats:
        """Normalised pixels: a row for each whole patch, as (channel, y, x)."""
        family, patch = self._family, self._projector.patch
        rows, columns = (side // patch for side in view.shape[:2])
        cut = view[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, CHANNELS)
        values = self._in_merge_order(cut.transpose(0, 2, 4, 1, 3)).astype(np.float32)
        values *= np.repeat(1 / (255 * family.deviation), patch**2)
        values -= np.repeat(family.mean / family.deviation, patch**2)
        return values

    def _ordered_positions(self, rows: int, columns: int) -> Floats:
        return self._in_merge_order(self._family.positions(rows, columns))

    def _in_merge_order(self, grid: np.ndarray) -> np.ndarray:
        """From [row, column, ...] to a matrix with a row for each patch."""
        (rows, columns, *rest), merge = grid.shape, self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, *rest).swapaxes(1, 2)
        return np.ascontiguousarray(squares.reshape(rows * columns, -1))

    def _run(self, graph: str, coordinates: np.ndarray, **inputs: Floats) -> Output:
        count = len(coordinates)
        batch = Batch(
            "prefill",
            [Segment(slot=0, start=0, count=count)],
            tokens=np.zeros(count, np.int32),
            coordinates=coordinates,
            wanted=np.arange(count if graph == "merger" else 0, dtype=np.int32),
            graph=graph,
            inputs={name: HostRows(values) for name, values in inputs.items()},
        )
        return self._runner.forward(batch)
