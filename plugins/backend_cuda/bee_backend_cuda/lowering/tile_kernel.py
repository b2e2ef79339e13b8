"""Launches of kernels/matmul.cu and matmul_wide.cu: which variant, and with what parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bee_core.contracts.ops import Linear

from ..formats import FORMATS, TILE_ROWS, Tiling, blocks, outputs
from ..launches import Defines, Launch, Module, Pointer
from ..varying import Size, varying
from .context import Folding, Operand, Pass, Scaling, Sink

MOST_PARTS, MOST_FORMATS, MOST_ROW_TILES = 4, 2, 4
LEAST_WARPS, CROWDED_WARPS, MOST_WARPS = 4, 12, 16
RESIDENT_WARPS = 32  # On a multiprocessor, when one row is multiplied.
REGISTERS = 65536
MORE_REGISTERS = {64: 80, 80: 128, 128: 168}  # With a second step of weights on its way.
FEW_GROUPS = 32
WIDE_WARPS, WIDE_ROW_TILES = 8, (8, 6, 4)
WIDE_FIXED_COST = 3  # Expanding a block's weights takes as long as multiplying so many row tiles.
WIDE_SHARED_BYTES, WARP_GROUP_SHARED_BYTES = 65 * 1024, 80 * 1024
WARP_GROUP_WORDS = 13  # Of the widest format that kernels/columns.cuh gives to warp groups.
WIDE_FROM = 0.45  # Of the multiprocessors, that the wide kernel must fill to be the quicker.


class Routing(NamedTuple):
    router: tuple[Pointer | None, ...]
    defines: Defines  # Of kernels/routing.cuh.
    group_count: Size
    row_tiles: Size
    experts: int
    choices: int  # Of one row.
    choices_per_input: int
    settled: bool = False


class Addition(NamedTuple):
    """The residual stream that a product joins, and the norm that then reads it."""

    residual: Pointer | None = None
    folding: Folding = Folding()


NO_ADDITION = Addition()


class Product(NamedTuple):
    """What a launch is in every batch."""

    formats: tuple[str, ...]
    outputs: tuple[int, ...]  # Of each part that has blocks of its own.
    warps: int
    gated: bool
    function: str
    tiled: bool
    multiprocessors: int
    warp_groups: bool  # Whether the card has sm_90's instructions for them.

    @property
    def words(self) -> int:
        return max(FORMATS[name].words for name in self.formats)

    def blocks(self, tiles: int) -> int:
        return sum(
            blocks(count, TILE_ROWS * (tiles // 2 if self.gated else tiles))
            for count in self.outputs
        )

    def module(self, file: str, tiles: int, row_tiles: int, **defines: int) -> Module:
        return Module.of(
            file,
            **dict(zip(("FIRST", "SECOND"), self.formats, strict=False)),
            WARPS=self.warps,
            TILES=tiles,
            ROW_TILES=row_tiles,
            GATED=int(self.gated),
            FUNCTION=self.function,
            **defines,
        )


class Variant(NamedTuple):
    module: Module
    row_blocks: int
    output_blocks: int
    threads: int
    shared_bytes: int


def _warps(tiles: int, steps: int, multiprocessors: int) -> int:
    """Enough to fill the card. It orders the sums, so it must not depend on the rows."""
    warps = LEAST_WARPS
    while warps < MOST_WARPS and 2 * warps * tiles <= RESIDENT_WARPS * multiprocessors:
        warps *= 2
    while warps > steps:
        warps //= 2
    # The largest blocks spill in a loop, and two of them leave the next kernel no room to start.
    crowded = steps > warps or tiles > multiprocessors
    return min(warps, CROWDED_WARPS) if crowded else warps


def _registers(words: int, tiles: int, row_tiles: int) -> int:
    """The fewest that hardly spill: resident warps are what hides the memory's latency."""
    if row_tiles > 1:
        return 168 if row_tiles > 2 and words > 13 else 128
    if tiles == 1:
        return 64 if words <= 13 else 80
    return 80 if words <= 9 else 128


def _residency(
    product: Product, grid: int, tiles: int, row_tiles: int, routed: bool
) -> tuple[int, bool]:
    """The blocks on a multiprocessor, and whether they have registers to spare."""
    fewest = _registers(product.words, tiles, row_tiles)
    most = MORE_REGISTERS.get(fewest, fewest)
    tight, roomy = (max(1, REGISTERS // (32 * product.warps * each)) for each in (fewest, most))
    needed = blocks(grid, product.multiprocessors)
    if routed:
        spare = row_tiles > 2
    elif needed <= tight:  # One wave of blocks is worth more than registers.
        spare = needed <= roomy
    else:
        spare = row_tiles > 2 or product.gated
    return roomy if spare else tight, spare


def _narrow(product: Product, row_blocks: int, row_tiles: int, routed: bool) -> Variant:
    # Two tiles share each load of the input, which pays once that has several rows. Many
    # experts' blocks are so small that it pays to have half as many.
    several = row_tiles > 1 and (routed or product.blocks(2) * 2 >= product.multiprocessors)
    several |= routed and row_blocks > FEW_GROUPS
    tiles, warps = 2 if product.gated or several else 1, product.warps
    grid = row_blocks * product.blocks(tiles)
    resident, spare = _residency(product, grid, tiles, row_tiles, routed)
    defines = {"ROUTED": int(routed), "TILED": int(product.tiled), "RESIDENT": resident}
    defines["AHEAD"] = int(spare and row_tiles <= 2)
    module = product.module("matmul.cu", tiles, row_tiles, **defines)
    shared_bytes = 4 * warps * 8 * row_tiles * (TILE_ROWS * tiles + 4)
    return Variant(module, row_blocks, product.blocks(tiles), 32 * warps, shared_bytes)


def _routed(product: Product, rows: int, groups: int, row_tiles: int, own: Defines) -> Variant:
    """`own` are the defines with which the kernel routes a lone row itself."""
    variant = _narrow(product, groups, row_tiles, routed=True)
    defines = variant.module.defines + (own if rows == 1 else ())
    return variant._replace(module=variant.module._replace(defines=defines))


def _wide(product: Product, rows: int) -> Variant:
    """One block fills a multiprocessor, so fewer rows to a block can save most of a wave."""
    output_blocks = product.blocks(2 * WIDE_WARPS)

    def cost(row_tiles: int) -> int:
        waves = blocks(blocks(rows, 8 * row_tiles) * output_blocks, product.multiprocessors)
        return waves * (row_tiles + WIDE_FIXED_COST)

    groups = product.warp_groups and product.words <= WARP_GROUP_WORDS
    row_tiles = max(WIDE_ROW_TILES) if groups else min(WIDE_ROW_TILES, key=cost)
    module = product.module("matmul_wide.cu", 2, row_tiles, WARP_GROUPS=int(groups))
    shared_bytes = WARP_GROUP_SHARED_BYTES if groups else WIDE_SHARED_BYTES
    return Variant(
        module, blocks(rows, 8 * row_tiles), output_blocks, 32 * WIDE_WARPS, shared_bytes
    )


def _variant(product: Product, rows: int) -> Variant:
    if rows > 8 * MOST_ROW_TILES:
        wide = _wide(product, rows)
        if wide.row_blocks * wide.output_blocks >= WIDE_FROM * product.multiprocessors:
            return wide
    row_blocks = blocks(rows, 8 * MOST_ROW_TILES)
    return _narrow(product, row_blocks, blocks(rows, 8 * row_blocks) if rows else 1, routed=False)


def tile_matmul(
    step: Pass,
    x: Operand,
    parts: Sequence[tuple[Linear, Sink]],
    *,
    gated: bool = False,
    function: str = "COPY",
    addition: Addition = NO_ADDITION,
    routing: Routing | None = None,
) -> Launch:
    """With `gated`, parts come as a gate and an up of one format, and go to the gate's sink.

    With `routing`, a second part or pair of parts is the shared expert's.
    """
    store, weights = step.weights, [linear.weight for linear, _ in parts]
    grids = {weight.type: store.grid(weight) for weight in weights}
    leading = weights[:1] if gated or routing else weights
    tiles = sum(Tiling.of(weight).tiles for weight in leading) * (routing.choices if routing else 1)
    multiprocessors = step.resources.card.multiprocessors
    warps = _warps(tiles, min(Tiling.of(weight).steps for weight in weights), multiprocessors)
    counts = tuple(map(outputs, leading))
    card = multiprocessors, step.resources.card.architecture == 90
    product = Product(tuple(grids), counts, warps, gated, function, x.tiled, *card)

    described: list[tuple[object, ...]] = [(None, None, Sink(), 0, 0)] * MOST_PARTS
    for number, (linear, sink) in enumerate(parts):
        weight, second_format = linear.weight, product.formats.index(linear.weight.type)
        pointers = step.matrix(weight), store.floats(linear.bias)
        described[number] = (*pointers, sink, outputs(weight), second_format)
    route: tuple[object, ...] = ((None,) * 7, 0, 0, False)
    if routing:
        route = (routing.router, routing.experts, routing.choices_per_input, routing.settled)
        own = () if routing.settled else routing.defines
        variant = varying(_routed, product, step.rows, routing.group_count, routing.row_tiles, own)
    else:
        variant = varying(_variant, product, step.rows)
    scaling = step.scalings.get(x, Scaling())
    job = (*described, (*grids.values(), None)[:2], x, scaling, *addition, route, step.rows)
    module, *grid, threads, shared_bytes = map(variant.part, Variant._fields)
    matrices = () if routing else tuple(map(store.matrix, weights))
    return Launch(module, "matmul", tuple(grid), threads, (job,), shared_bytes, weights=matrices)
