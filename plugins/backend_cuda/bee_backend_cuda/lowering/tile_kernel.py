"""Launches of kernels/matmul.cu: which variant, and with what parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bee_core.contracts.ops import Linear

from ..formats import FORMATS, TILE_ROWS, Tiling, blocks, outputs
from ..launches import Launch, Module, Pointer
from .context import Operand, Pass, Sink

ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3}
MOST_PARTS, MOST_FORMATS, MOST_ROW_TILES = 4, 2, 4
NEVER = 2**31 - 1
LEAST_WARPS, MOST_WARPS = 4, 16
RESIDENT_WARPS = 32  # On a multiprocessor, when one row is multiplied.
REGISTERS = 65536


class Routing(NamedTuple):
    groups: Pointer
    group_count: int
    row_tiles: int
    top_k: int
    choices_per_input: int


def _warps(tiles: int, steps: int, multiprocessors: int) -> int:
    """Enough to fill the card. It orders the sums, so it must not depend on the rows."""
    warps = LEAST_WARPS
    while warps < MOST_WARPS and 2 * warps * tiles <= RESIDENT_WARPS * multiprocessors:
        warps *= 2
    while warps > steps:
        warps //= 2
    return warps


def _registers(words: int, tiles: int, row_tiles: int) -> int:
    """The fewest that do not spill: resident warps are what hides the memory's latency."""
    if row_tiles > 1:
        return 128 if row_tiles == 2 else 168
    if tiles == 1:
        return 64 if words <= 13 else 80
    return 80 if words <= 9 else 128


def tile_matmul(
    step: Pass,
    x: Operand,
    parts: Sequence[tuple[Linear, Sink]],
    *,
    gated: bool = False,
    activation: str | None = None,
    residual: Pointer | None = None,
    routing: Routing | None = None,
) -> Launch:
    """With `gated`, the parts are a gate and an up of one format, and go to the first's sink."""
    tilings = [Tiling.of(linear.weight) for linear, _ in parts]
    formats = list(dict.fromkeys(linear.weight.type for linear, _ in parts))
    all_tiles = tilings[0].tiles if gated else sum(tiling.tiles for tiling in tilings)
    experts, multiprocessors = routing.top_k if routing else 1, step.resources.card.multiprocessors
    warps = _warps(all_tiles * experts, min(tiling.steps for tiling in tilings), multiprocessors)
    wide = routing.row_tiles if routing else min(blocks(step.rows, 8), MOST_ROW_TILES)
    # Two tiles share each load of the input, which pays once that has several rows.
    tiles = 2 if gated or (wide > 1 and all_tiles >= multiprocessors) else 1
    block_outputs = TILE_ROWS if gated else TILE_ROWS * tiles

    described: list[tuple[object, ...]] = []
    first_block = 0
    for linear, sink in parts:
        weight, store = linear.weight, step.weights
        pointers = store.matrix(weight), store.grid(weight), store.floats(linear.bias)
        described.append(
            (*pointers, sink, outputs(weight), first_block, formats.index(weight.type))
        )
        first_block += blocks(outputs(weight), block_outputs)
    described += [(None, None, None, Sink(), 0, NEVER, 0)] * (MOST_PARTS - len(parts))
    route = (
        (routing.groups, tilings[0].tiles, routing.choices_per_input) if routing else (None, 0, 0)
    )
    job = (*described, x, residual, route, step.rows, ACTIVATIONS[activation])

    grid = (
        routing.group_count if routing else blocks(step.rows, 8 * wide),
        first_block // 2 if gated else first_block,
    )
    registers = _registers(max(FORMATS[name].words for name in formats), tiles, wide)
    module = Module.of(
        "matmul.cu",
        **dict(zip(("FIRST", "SECOND"), formats, strict=False)),
        WARPS=warps,
        TILES=tiles,
        ROW_TILES=wide,
        GATED=int(gated),
        ROUTED=int(routing is not None),
        TILED=int(x.tiled),
        RESIDENT=max(1, REGISTERS // (32 * warps * registers)),
    )
    shared_bytes = 4 * warps * 8 * wide * (TILE_ROWS * tiles + 4)
    return Launch(module, "matmul", grid, 32 * warps, (job,), shared_bytes)
