"""Ops that treat each row by itself, and those that bring rows from the host."""

from collections.abc import Iterator

import numpy as np

from bee_core import ConfigError
from bee_core.contracts import ops
from bee_core.contracts.weights import Weight

from ..formats import FORMATS, blocks
from ..launches import Launch, Module, Pointer, Receive, Send, Work
from ..varying import SHAPE
from ..weights import weights_module
from .chains import MOST_THREADS, PER_THREAD, THREADS, Chain, Source, Stage
from .context import Pass, Sink

WIDEST_BLOCK = PER_THREAD * MOST_THREADS
CUSTOM_THREADS, FEED_BACK_THREADS = 256, 512


def _adopt(step: Pass, value: ops.Value, floats: Pointer) -> Iterator[Chain]:
    """Give a value that lies at `floats` its other forms."""
    if value is step.graph.result:
        yield Chain.of(floats, step.rows, value.width, Stage("COPY", out=step.sink(value)))
    elif (operand := step.sink(value, floats=floats).operand).data:
        yield Chain.of(floats, step.rows, value.width, Stage("COPY", out=Sink(operand)))


def _chain(step: Pass, x: ops.Value, stage: Stage) -> Chain:
    return Chain.of(step.floats(x), step.rows, x.width, stage)


def _require_one_block(columns: int, what: str) -> None:
    if columns > WIDEST_BLOCK:
        raise ConfigError(
            f"The CUDA backend runs {what} up to {WIDEST_BLOCK} wide; this model has one that is "
            f"{columns} wide. Use --backend cpu."
        )


def take_input(step: Pass, op: ops.Input) -> Iterator[Chain]:
    return _adopt(step, op.out, step.resources.fed(op.out))


def embed(step: Pass, op: ops.Embed) -> Iterator[Work | Chain]:
    table, out = op.table, step.resources.fed(op.out)
    entries = step.table(SHAPE.part("embeddings").item(step.uses.embeds.index(op)))
    tokens = step.table(SHAPE.part("tokens")) if op.placeholder is None else None
    sizes = table.columns, table.nbytes // table.rows
    strips = blocks(table.columns, 8 * FORMATS[table.type].pieces)
    arguments = (entries, tokens, step.weights.grid(table), out, *sizes)
    yield Launch(weights_module(table), "embed", (step.rows, blocks(strips, 32)), 32, arguments)
    yield from _adopt(step, op.out, out)


def feed_back(step: Pass, op: ops.FeedBack) -> Iterator[Work | Chain]:
    table, outputs = op.table, [step.borrow_floats(value) for value in op.out]
    stored = step.weights.table(table), step.weights.grid(table), table.nbytes // table.rows
    earlier = step.floats(op.logits), step.floats(op.state), *map(step.floats, op.given)
    job = (step.table(SHAPE.part("tokens")), *earlier, *outputs, *stored, *table.shape)
    yield Launch(weights_module(table), "feed_back", (step.rows,), FEED_BACK_THREADS, (job,))
    for value, floats in zip(op.out, outputs, strict=True):
        yield from _adopt(step, value, floats)


def norm(step: Pass, op: ops.Norm) -> Iterator[Chain]:
    _require_one_block(op.x.width, "norms")
    if step.folded.of_input.get(op.x) is op:
        return
    kind = "LAYER_NORM" if op.centred else "RMS_NORM"
    reads = step.floats(op.residual), step.weights.floats(op.weight), step.weights.floats(op.bias)
    guesses = step.guessing_from(op)
    yield _chain(step, op.x, Stage(kind, *reads, step.sink(op.out), float(op.epsilon), 0, guesses))


def elementwise(step: Pass, op: ops.Elementwise) -> Iterator[Chain]:
    x, y, width = step.floats(op.x), op.y, op.x.width
    if op.function in ("slice", "concatenate"):
        copy = (Stage("COPY", out=step.sink(op.out)),)
        if op.function == "slice":
            yield Chain(Source(x.at(4 * op.start), pitch=width), copy, step.rows, op.out.width)
        else:
            assert isinstance(y, ops.Value)
            both = Source(x, second=step.floats(y), pitch=width, columns=width)
            yield Chain(both, copy, step.rows, op.out.width, "COLUMNS")
        return
    stage = Stage(op.function.upper(), out=step.sink(op.out))
    if isinstance(y, ops.Value):
        stage = stage._replace(other=step.floats(y))
    elif isinstance(y, Weight):
        stage = stage._replace(vector=step.weights.floats(y), size=y.columns)
    else:
        stage = stage._replace(number=float(y))
    yield _chain(step, op.x, stage)


def hadamard(step: Pass, op: ops.HadamardTransform) -> Iterator[Chain]:
    _require_one_block(op.size, "Hadamard transforms")
    before, after = (step.constant(signs) for signs in (op.signs_before, op.signs_after))
    stage = Stage("HADAMARD", None, before, after, step.sink(op.out), size=op.size)
    chain = _chain(step, op.x, stage)
    if op.order is not None:
        source = chain.source._replace(order=step.constant(op.order, np.int32), columns=op.x.width)
        chain = chain._replace(source=source, reads="COLUMNS")
    yield chain


def convolve(step: Pass, op: ops.Convolve) -> Iterator[Work]:
    width, base = op.x.width, step.weights.floats(op.base)
    reads = step.floats(op.x), base, step.floats(op.dynamic), step.floats(op.residual)
    arguments = (step.resources.tables, *reads, step.sink(op.out), width, op.base.rows, op.size)
    grid = (step.rows, blocks(width, THREADS))
    yield Launch(Module("convolve.cu"), "convolve_rows", grid, THREADS, arguments)


def tap(step: Pass, op: ops.Tap) -> Iterator[Chain]:
    width = step.uses.tap_width
    place = step.scratch.named("taps", 4 * step.most_rows * width).at(4 * step.tapped)
    step.tapped += op.x.width
    yield _chain(step, op.x, Stage("COPY", out=Sink(floats=place, pitch=width)))


def select(step: Pass, op: ops.Select) -> Iterator[Chain]:
    step.keep_wanted_rows()
    source = Source(step.floats(op.x), step.table(SHAPE.part("wanted")), pitch=op.x.width)
    yield Chain(source, (Stage("COPY", out=step.sink(op.out)),), step.rows, op.x.width)


def custom(step: Pass, op: ops.Custom) -> Iterator[Work | Chain]:
    widths = ", ".join(str(value.width) for value in op.inputs)
    given = f"constexpr int WIDTH = {op.out.width}, INPUT_WIDTHS[] = {{{widths}}};"
    fragment = f"__device__ {given}\n{op.kernels['cuda']}"
    module = Module("custom.cu", headers=(("op_fragment.cuh", fragment),))
    inputs, out = tuple(map(step.floats, op.inputs)), step.borrow_floats(op.out)
    yield Launch(module, "custom", (step.rows,), CUSTOM_THREADS, (inputs, out))
    yield from _adopt(step, op.out, out)


def send(step: Pass, op: ops.Offload) -> Iterator[Send]:
    yield Send(tuple((step.floats(value), value.width) for value in op.inputs), step.rows)


def receive(step: Pass, op: ops.Offload) -> Iterator[Receive | Chain]:
    outputs = tuple((step.borrow_floats(value), value.width) for value in op.out)
    yield Receive(op.name, outputs, step.rows)
    for value, (floats, _) in zip(op.out, outputs, strict=True):
        yield from _adopt(step, value, floats)
