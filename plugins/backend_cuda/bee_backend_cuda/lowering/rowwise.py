"""Inputs, embeddings, norms, taps and the choice of rows."""

from collections.abc import Iterator

from bee_core import ConfigError
from bee_core.contracts import ops

from ..formats import FORMATS, blocks, round_up
from ..launches import Launch, Module, Pointer, Work
from ..weights import weights_module
from .context import Pass, Sink

ROWWISE = Module("rowwise.cu")
THREADS, PER_THREAD, NORM_THREADS = 128, 8, 1024


def copy_rows(
    step: Pass, x: Pointer, out: Sink, width: int, chosen: Pointer | None = None
) -> Launch:
    grid = (step.rows, blocks(width, PER_THREAD * THREADS))
    return Launch(ROWWISE, "copy_rows", grid, THREADS, (x, chosen, out, width))


def _adopt(step: Pass, value: ops.Value) -> Iterator[Work]:
    """Give a value that the host has written its other forms."""
    fed = step.resources.fed(value, step.rows)
    if value is step.graph.result:
        yield copy_rows(step, fed, step.sink(value), value.width)
    elif (operand := step.sink(value, floats=fed).operand).data:
        yield copy_rows(step, fed, Sink(operand), value.width)


def take_input(step: Pass, op: ops.Input) -> Iterator[Work]:
    return _adopt(step, op.out)


def embed(step: Pass, op: ops.Embed) -> Iterator[Work]:
    table = op.table
    strips = blocks(table.columns, 8 * FORMATS[table.type].pieces)
    arguments = (
        *(step.table("embeddings"), step.table("tokens"), step.weights.grid(table)),
        *(step.resources.fed(op.out, step.rows), table.columns, table.nbytes // table.rows),
    )
    yield Launch(weights_module(table), "embed", (step.rows, blocks(strips, 32)), 32, arguments)
    yield from _adopt(step, op.out)


def norm(step: Pass, op: ops.Norm) -> Iterator[Work]:
    width = op.x.width
    if width > PER_THREAD * NORM_THREADS:
        raise ConfigError(
            f"The CUDA backend runs models up to {PER_THREAD * NORM_THREADS} wide; this one "
            f"is {width} wide. Use --backend cpu."
        )
    arguments = (
        *(step.floats(op.x), step.weights.floats(op.weight), step.weights.floats(op.bias)),
        *(step.sink(op.out), width, float(op.epsilon), op.centred),
    )
    threads = round_up(blocks(width, PER_THREAD), 32)
    yield Launch(ROWWISE, "norm_rows", (step.rows,), threads, arguments)


def tap(step: Pass, op: ops.Tap) -> Iterator[Work]:
    width = step.graph.tap_width
    place = step.resources.taps(width, step.rows).at(4 * step.tapped)
    step.tapped += op.x.width
    yield copy_rows(step, step.floats(op.x), Sink(floats=place, pitch=width), op.x.width)


def select(step: Pass, op: ops.Select) -> Iterator[Work]:
    step.rows, step.bulk = step.shape.wanted, False
    yield copy_rows(step, step.floats(op.x), step.sink(op.out), op.x.width, step.table("wanted"))
