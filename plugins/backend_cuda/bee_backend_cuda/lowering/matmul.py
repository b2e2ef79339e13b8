"""Projections and feed-forward blocks: the tile kernel for decoding, cuBLAS for prefill."""

from collections.abc import Iterator, Sequence

from bee_core.contracts import ops
from bee_core.contracts.ops import Linear, Mlp

from ..formats import TILE_ROWS, Tiling, blocks, outputs
from ..launches import Gemm, Launch, Work
from ..weights import weights_module
from .chains import Chain, Source, Stage
from .context import Operand, Pass, Sink
from .tile_kernel import MOST_FORMATS, MOST_PARTS, NO_ADDITION, Addition, Routing, tile_matmul

OPERAND_SCALE = 16.0
EXPAND_WARPS = 4
EXPANDED_BYTES = 192 * 2**20  # A larger matrix is expanded and multiplied in parts.


def matmul(step: Pass, op: ops.MatMul) -> Iterator[Work | Chain]:
    parts = [(linear, step.sink(out)) for linear, out in zip(op.linears, op.out, strict=True)]
    addition = Addition(step.floats(op.residual), step.folding(op.out[0]))
    return project(step, step.operand(op.x), parts, addition)


def feed_forward(step: Pass, op: ops.FeedForward) -> Iterator[Work | Chain]:
    addition = Addition(step.floats(op.residual), step.folding(op.out))
    return mlp(step, step.operand(op.x), op.mlp, step.sink(op.out), addition)


def mlp(
    step: Pass, x: Operand, weights: Mlp, out: Sink, addition: Addition = NO_ADDITION
) -> Iterator[Work | Chain]:
    hidden = step.temporary_operand(outputs(weights.up.weight))
    yield from activate(step, x, [weights], hidden)
    yield from project(step, hidden, [(weights.down, out)], addition)


def project(
    step: Pass, x: Operand, parts: Sequence[tuple[Linear, Sink]], addition: Addition = NO_ADDITION
) -> Iterator[Work | Chain]:
    if not step.bulk:
        for together in _launch_groups(parts):
            yield tile_matmul(step, x, together, addition=addition)
        return
    for linear, sink in parts:
        width = outputs(linear.weight)
        product = sink if sink.floats else Sink(floats=step.temporary_floats(width), pitch=width)
        yield from _bulk_product(step, x, linear, product)
        if addition.residual or linear.bias or sink.operand.data:
            add = Stage("ADD", addition.residual, step.weights.floats(linear.bias), out=sink)
            assert product.floats is not None
            yield Chain(Source(product.floats, pitch=product.pitch), (add,), step.rows, width)


def activate(
    step: Pass, x: Operand, banks: Sequence[Mlp], hidden: Operand, routing: Routing | None = None
) -> Iterator[Work | Chain]:
    """The first half of an MLP. With `routing`, a second bank is the shared expert."""
    linears = [linear for bank in banks for linear in (bank.gate, bank.up) if linear]
    gated, function = banks[0].gate is not None, banks[0].activation.upper()
    by_tiles = routing is not None or not step.bulk
    if by_tiles and (not gated or linears[0].weight.type == linears[1].weight.type):
        parts = [(linear, Sink(hidden)) for linear in linears]
        yield tile_matmul(step, x, parts, gated=gated, function=function, routing=routing)
        return
    width, per_row = outputs(linears[0].weight), routing.choices if routing else 1
    products = [step.temporary_floats(width, per_row) for _ in linears]
    for linear, product in zip(linears, products, strict=True):
        sink = Sink(floats=product, pitch=width)
        if by_tiles:
            yield tile_matmul(step, x, [(linear, sink)], routing=routing)
        else:
            yield from _bulk_product(step, x, linear, sink)
    biases = [None if by_tiles else step.weights.floats(linear.bias) for linear in linears]
    stages = [Stage("ADD", vector=biases[0])] if biases[0] else []
    last = Stage(function, products[1], biases[1]) if gated else Stage(function, number=1.0)
    yield Chain.of(
        products[0], per_row * step.rows, width, *stages, last._replace(out=Sink(hidden))
    )


def _launch_groups(parts: Sequence[tuple[Linear, Sink]]) -> Iterator[list[tuple[Linear, Sink]]]:
    group: list[tuple[Linear, Sink]] = []
    for part in parts:
        formats = {linear.weight.type for linear, _ in (*group, part)}
        if len(group) == MOST_PARTS or len(formats) > MOST_FORMATS:
            yield group
            group = []
        group.append(part)
    yield group


def _bulk_product(step: Pass, x: Operand, linear: Linear, out: Sink) -> Iterator[Work]:
    weight, tiling = linear.weight, Tiling.of(linear.weight)
    width, tiles, grid = outputs(weight), step.matrix(weight), step.weights.grid(weight)
    part_rows = EXPANDED_BYTES // (2 * tiling.columns) // 256 * 256
    expanded = step.scratch.named("expanded", 2 * min(tiling.rows, part_rows) * tiling.columns)
    assert x.data is not None and out.floats is not None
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
        sizes = (step.rows, count, tiling.columns, out.pitch)
        yield Gemm(expanded, x.data, out.floats.at(4 * first), *sizes, OPERAND_SCALE)
