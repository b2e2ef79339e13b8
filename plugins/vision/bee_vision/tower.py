"""Running the tower: from a view's pixels to patches in merge order, and on to embeddings."""

from __future__ import annotations

import functools

import numpy as np

from bee_core.contracts.arrays import Floats
from bee_core.contracts.backend import Runner
from bee_core.contracts.batch import Batch, Segment
from bee_core.host_rows import HostRows

from .family import Family
from .projector import CHANNELS


class Tower:
    """Runs the program of `tower_program.describe`, one view at a time."""

    def __init__(self, family: Family, runner: Runner) -> None:
        self._projector, self._merge, self._runner = family.projector, family.merge, runner
        self._positions = functools.lru_cache(1)(self._learned_positions)

    def encode(self, view: np.ndarray) -> Floats:
        """From bytes [height, width, channel] to a row for each token."""
        rows, columns = (side // self._projector.patch for side in view.shape[:2])
        grid = self._in_merge_order(
            np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0)
        )
        positions = self._positions(rows, columns)
        patches = self._run("tower", grid, pixels=self.patches(view), positions=positions)
        merged = patches.reshape(len(patches) // self._merge**2, -1)
        return self._run("merger", grid[: len(merged)], merged=merged).copy()

    def patches(self, view: np.ndarray) -> Floats:
        """Normalised pixels: a row for each whole patch, as (channel, y, x)."""
        projector, patch = self._projector, self._projector.patch
        rows, columns = (side // patch for side in view.shape[:2])
        cut = view[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, CHANNELS)
        values = self._in_merge_order(cut.transpose(0, 2, 4, 1, 3)).astype(np.float32)
        values *= np.repeat(1 / (255 * projector.deviation), patch**2)
        values -= np.repeat(projector.mean / projector.deviation, patch**2)
        return values

    def _learned_positions(self, rows: int, columns: int) -> Floats:
        """The table, stretched bilinearly with its corners on the corner patches."""
        side = self._projector.side // self._projector.patch
        table = self._projector.positions.floats().reshape(side, side, -1)
        across = _stretched(table.swapaxes(0, 1), columns).swapaxes(0, 1)
        return self._in_merge_order(_stretched(across, rows))

    def _in_merge_order(self, grid: np.ndarray) -> np.ndarray:
        """From [row, column, ...] to a matrix with a row for each patch."""
        (rows, columns, *rest), merge = grid.shape, self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, *rest).swapaxes(1, 2)
        return np.ascontiguousarray(squares.reshape(rows * columns, -1))

    def _run(self, graph: str, coordinates: np.ndarray, **inputs: Floats) -> Floats:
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
        result = self._runner.forward(batch).result
        assert result is not None
        return result.numpy()


def _stretched(table: Floats, count: int) -> Floats:
    places = np.linspace(0, len(table) - 1, count)
    below = places.astype(np.intp)
    share = (places - below).astype(np.float32)[:, None, None]
    blend: Floats = table[below] * (1 - share)
    blend += table[np.minimum(below + 1, len(table) - 1)] * share
    return blend
