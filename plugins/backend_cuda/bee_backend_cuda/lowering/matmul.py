"""Projections and feed-forward blocks: the tile kernel for decoding, cuBLAS for prefill."""

from collections.abc import Iterator, Sequence

from bee_core.contracts import ops
from bee_core.contracts.ops import Linear, Mlp

from ..formats import TILE_ROWS, Tiling, blocks, outputs
from ..launches import Gemm, Launch, Pointer, Work
from ..weights import weights_module
from .context import Operand, Pass, Sink
from .rowwise import PER_THREAD, ROWWISE, THREADS
from .tile_kernel import ACTIVATIONS, MOST_FORMATS, MOST_PARTS, Routing, tile_matmul

OPERAND_SCALE = 16.0
EXPAND_WARPS = 4
EXPANDED_BYTES = 192 * 2**20  # A larger matrix is expanded and multiplied in parts.

Term = tuple[Pointer | None, Pointer | None]  # Values, and a bias to add to them.


def matmul(step: Pass, op: ops.MatMul) -> Iterator[Work]:
    parts = [(linear, step.sink(out)) for linear, out in zip(op.linears, op.out, strict=True)]
    return project(step, step.operand(op.x), parts, step.floats(op.residual))


def feed_forward(step: Pass, op: ops.FeedForward) -> Iterator[Work]:
    return mlp(step, step.operand(op.x), op.mlp, step.sink(op.out), step.floats(op.residual))


def mlp(
    step: Pass, x: Operand, weights: Mlp, out: Sink, residual: Pointer | None = None
) -> Iterator[Work]:
    hidden = step.temporary_operand(outputs(weights.up.weight))
    yield from activate(step, x, weights, hidden)
    yield from project(step, hidden, [(weights.down, out)], residual)


def project(
    step: Pass, x: Operand, parts: Sequence[tuple[Linear, Sink]], residual: Pointer | None = None
) -> Iterator[Work]:
    if not step.bulk:
        for together in _launch_groups(parts):
            yield tile_matmul(step, x, together, residual=residual)
        return
    for linear, sink in parts:
        width = outputs(linear.weight)
        product = sink.floats or step.temporary_floats(width)
        yield from _bulk_product(step, x, linear, product)
        if residual or linear.bias or sink.operand.data:
            term = (product, step.weights.floats(linear.bias))
            yield _finish(step.rows, width, [term], sink, residual=residual)


def activate(
    step: Pass, x: Operand, weights: Mlp, hidden: Operand, routing: Routing | None = None
) -> Iterator[Work]:
    """The first half of an MLP."""
    linears = [linear for linear in (weights.gate, weights.up) if linear]
    by_tiles = routing is not None or not step.bulk
    if by_tiles and len({linear.weight.type for linear in linears}) == 1:
        parts = [(linear, Sink(hidden)) for linear in linears]
        gated = weights.gate is not None
        yield tile_matmul(
            step, x, parts, gated=gated, activation=weights.activation, routing=routing
        )
        return
    width, rows = outputs(weights.up.weight), step.rows * (routing.top_k if routing else 1)
    terms: list[Term] = []
    for linear in linears:
        product = step.temporary_floats(width, rows)
        if by_tiles:
            yield tile_matmul(step, x, [(linear, Sink(Operand(), product, width))], routing=routing)
        else:
            yield from _bulk_product(step, x, linear, product)
        terms.append((product, None if by_tiles else step.weights.floats(linear.bias)))
    yield _finish(rows, width, terms, Sink(hidden), activation=weights.activation)


def _launch_groups(parts: Sequence[tuple[Linear, Sink]]) -> Iterator[list[tuple[Linear, Sink]]]:
    group: list[tuple[Linear, Sink]] = []
    for part in parts:
        formats = {linear.weight.type for linear, _ in (*group, part)}
        if len(group) == MOST_PARTS or len(formats) > MOST_FORMATS:
            yield group
            group = []
        group.append(part)
    yield group


def _bulk_product(step: Pass, x: Operand, linear: Linear, out: Pointer) -> Iterator[Work]:
    weight, tiling = linear.weight, Tiling.of(linear.weight)
    width, tiles, grid = outputs(weight), step.weights.matrix(weight), step.weights.grid(weight)
    part_rows = EXPANDED_BYTES // (2 * tiling.columns) // 256 * 256
    expanded = step.scratch.named("expanded", 2 * min(tiling.rows, part_rows) * tiling.columns)
    assert x.data is not None
    for first in range(0, width, part_rows):
        count = min(part_rows, width - first)
        steps = blocks(count, TILE_ROWS) * tiling.steps
        yield Launch(
            weights_module(weight),
            "expand_tiles",
            (blocks(steps, EXPAND_WARPS),),
            32 * EXPAND_WARPS,
            (tiles.at(first // TILE_ROWS * tiling.tile_bytes), grid, expanded, tiling.steps, steps),
        )
        sizes = (step.rows, count, tiling.columns, width)
        yield Gemm(expanded, x.data, out.at(4 * first), *sizes, OPERAND_SCALE)


def _finish(
    rows: int,
    width: int,
    terms: Sequence[Term],
    out: Sink,
    *,
    residual: Pointer | None = None,
    activation: str | None = None,
) -> Launch:
    first, second, *_ = (*terms, (None, None))
    arguments = (first, second, residual, out, width, ACTIVATIONS[activation])
    return Launch(
        ROWWISE, "finish_rows", (rows, blocks(width, PER_THREAD * THREADS)), THREADS, arguments
    )
