"""The ops that keep no state, each against the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.arrays import Floats
from ...contracts.backend import TAPS
from ...contracts.ops import Linear, Mlp
from ...contracts.weights import Weight
from ...host_rows import HostRows
from ...models.builder import ExpertsBlock, GraphBuilder
from ...plugins.negotiation import HOST
from ..driver import Driver, Feed
from ..random_weights import FLOAT_TYPES, WEIGHT_TYPES, block_size, decoded, random_weight
from .check import NotApplicableError, may_refuse
from .graphs import uniform
from .subject import Script, Subject, blank, normal
from .tolerances import HALF, INT8, INT8_TWICE, expect, expect_close, expect_identical

# Around the edges of every likely tile.
ROW_COUNTS = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 65, 160)
LIMITS = {"prefill_rows": 160, "draft_rows": 160}


def random_linear(
    rng: np.random.Generator, type: str, *shape: int, bias: bool = False, gain: float = 1.0
) -> Linear:
    weight = random_weight(type, shape, rng, deviation=gain * shape[-1] ** -0.5)
    return Linear(weight, uniform(rng, -1, 1, shape[-2]) if bias else None)


def row_wise(x: Floats, counts: tuple[int, ...] = (1, 5, 37), **others: Floats) -> Script:
    """Run some rows as a decode batch and all as a prefill. The decode batches must agree."""

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        def run(rows: slice, role: str) -> Floats:
            driver.reset()
            inputs = {name: values[rows] for name, values in {"x": x, **others}.items()}
            return driver.run(blank(len(x[rows])), role=role, inputs=inputs).result

        whole = run(slice(None), "decode")
        for count in counts:  # From the end, so that each row also changes its place in a tile.
            some = run(slice(-count, None), "decode")
            expect_identical(some, whole[-count:], f"{count} rows against {len(x)}")
        return {"decode": whole, "prefill": run(slice(None), "prefill")}

    return script


def weight_type(subject: Subject, type: str) -> None:
    """Products on an odd number of blocks and outputs, at every batch size; then a lookup."""
    if type not in WEIGHT_TYPES:
        raise NotApplicableError(f"the gguf package has no reference for {type}")
    rng, graph = np.random.default_rng(0), GraphBuilder()
    width = 768 if block_size(type) > 64 else 576
    linear = random_linear(rng, type, 83, width)
    x = normal(rng, 160, width) * np.float32(10) ** rng.integers(-1, 3, (160, 1))
    x[-2] = 0
    product = graph.finish(graph.linear(graph.input("x", width), linear))
    tolerance = HALF if type in FLOAT_TYPES else INT8
    subject.compare(product, row_wise(x.astype(np.float32), ROW_COUNTS), tolerance, **LIMITS)

    graph = GraphBuilder()
    with subject.drive(graph.finish(graph.embed(linear.weight))) as driver:
        tokens = [82, 0, 17, 17, 64]
        expect_close(driver.prefill(tokens), decoded(linear.weight)[tokens], HALF, "embedding")


def odd_shapes(subject: Subject, type: str, outputs: int, width: int) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x = graph.input("x", width)
    out = graph.linear(x, random_linear(rng, type, outputs, width), graph.input("offset", outputs))
    # A few numbers may all be near zero, where a relative error means nothing.
    offset = np.full((40, outputs), 6 if outputs < 16 else 0, np.float32)
    script = row_wise(normal(rng, 40, width), offset=offset)
    with may_refuse():
        subject.compare(graph.finish(out), script, HALF if type in FLOAT_TYPES else INT8, **LIMITS)


def projections(subject: Subject) -> None:
    """One op with several types, biases and a slice of a matrix; then one with a residual."""
    subject.need(TAPS)
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x = graph.input("x", 256)
    stacked = random_linear(rng, "Q8_0", 100, 256).weight
    linears = (
        random_linear(rng, "Q4_K", 96, 256, bias=True),
        random_linear(rng, "F16", 6, 256, bias=True),
        Linear(stacked.slice_rows(6, 70)),
        random_linear(rng, "Q6_K", 48, 256),
    )
    for out in graph.project(x, *linears):
        graph.tap(out)
    out = graph.linear(x, random_linear(rng, "Q8_0", 256, 256, bias=True), residual=x)
    graph.tap(x)  # The residual must survive its use.

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        return driver.run(blank(9), inputs={"x": normal(rng, 9, 256)})._asdict()

    subject.compare(graph.finish(out), script, INT8)


def norm(subject: Subject, centred: bool) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder(epsilon=1e-4)
    bias = uniform(rng, -1, 1, 200) if centred else None
    out = graph.norm(graph.input("x", 200), uniform(rng, 0.5, 1.5, 200), bias, centred=centred)
    # Small rows show the epsilon, and the squares of large ones overflow a float16.
    x = (normal(rng, 40, 200) + 0.7) * np.geomspace(1e-3, 1e4, 40, dtype=np.float32)[:, None]
    subject.compare(graph.finish(out), row_wise(x), HALF, **LIMITS)


def feed_forward(
    subject: Subject, type: str, activation: Literal["silu", "gelu", "gelu_tanh"], gated: bool
) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    hidden = 512 if block_size(type) > 32 else 160
    mlp = Mlp(
        gate=random_linear(rng, type, hidden, 256, gain=2) if gated else None,
        up=random_linear(rng, type, hidden, 256, bias=not gated, gain=2),
        down=random_linear(rng, type, 256, hidden, bias=not gated),
        activation=activation,
    )
    x = graph.input("x", 256)
    out = graph.feed_forward(x, mlp, residual=x if gated else None)
    tolerance = HALF if type in FLOAT_TYPES else INT8_TWICE
    subject.compare(graph.finish(out), row_wise(normal(rng, 40, 256)), tolerance, **LIMITS)


def experts(subject: Subject, type: str, count: int, top_k: int, shared: bool) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    hidden = max(block_size(type), 32)

    def mlp(*bank: int) -> Mlp:
        gate, up = (random_linear(rng, type, *bank, hidden, 256) for _ in range(2))
        return Mlp(gate, up, random_linear(rng, type, *bank, 256, hidden, gain=4))

    router = normal(rng, count, 256) / 16
    router[-1] = router[1]  # A tie, which goes to the lower expert.
    block = ExpertsBlock(
        router=Weight.from_array("router", router), experts=mlp(count), top_k=top_k
    )
    if shared:
        block = attrs.evolve(
            block, shared=mlp(), shared_gate=random_linear(rng, "F32", 1, 256).weight
        )
    stream = graph.input("x", 256)
    out = graph.feed_forward(stream, block, residual=stream if shared else None)

    # Where the last expert in and the first one out are nearly tied, either choice is right.
    x = normal(rng, 400, 256)
    ranked = -np.sort(-np.einsum("rw,ew->re", x, router))
    margins = ranked[:, top_k - 1] - ranked[:, top_k]
    x = x[(margins > 0.02) | (margins == 0)][:100]
    tolerance = HALF if type in FLOAT_TYPES else INT8_TWICE
    subject.compare(graph.finish(out), row_wise(x, (1, 2, 8, 37)), tolerance, **LIMITS)


def embeddings_and_select(subject: Subject) -> None:
    subject.need(TAPS)
    rng, graph = np.random.default_rng(0), GraphBuilder()
    table = random_weight("F16", (50, 64), rng, deviation=1)
    x = graph.embed(table)
    graph.tap(x)
    out = graph.logits(x, uniform(rng, 0.5, 1.5, 64), Linear(table))  # One weight in two roles.

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        feed = Feed([3, -1, -1, 49, -1, 0])
        results: dict[str, Floats] = {}
        for role in ("prefill", "decode"):
            some = driver.run(feed, role=role, embeddings=normal(rng, 3, 64), wanted=[1, 3, 4])
            none = driver.run(feed, role=role, embeddings=normal(rng, 3, 64), wanted=[])
            expect(not len(none.result), "a batch that wants no rows has a result")
            results |= {role: some.result, f"{role} taps": np.vstack([some.taps, none.taps])}
        return results

    subject.compare(graph.finish(out), script, HALF)


def rows(subject: Subject) -> None:
    """`top` and `take`, on rows as wide as a vocabulary and full of ties."""
    rng, graph = np.random.default_rng(0), GraphBuilder()
    # Rows of the table come through a lookup unchanged.
    values = np.round(normal(rng, 6, 50_016) * 8) * np.float32(0.5)
    values[1], values[2, -1], values[3] = 0, 99, values[3] - 200
    with subject.drive(
        graph.finish(graph.embed(Weight.from_array("table", values))), prefill_rows=8
    ) as driver:
        result = driver.forward(Feed(range(6))).result
        expect(result is not None and len(result) == 6, "the result does not have 6 rows")
        assert result is not None
        picked = result.take([5, 1, 1, 3, 2]).take([4, 0, 1, 3])
        for got, wanted in ((result, values), (picked, values[[2, 5, 1, 3]])):
            for k in (1, 7, 40, 200):
                top, ideal = got.top(k, log_total=True), HostRows(wanted).top(k, log_total=True)
                expect(np.array_equal(top.ids, ideal.ids), f"top({k}) has other ids")
                expect_identical(top.values, ideal.values, f"top({k})")
                assert top.log_total is not None and ideal.log_total is not None
                expect(np.abs(top.log_total - ideal.log_total).max() < 1e-3, "log_total is wrong")
            expect_identical(got.numpy(), wanted, "numpy()")


def two_programs(subject: Subject) -> None:
    """A drafter shares a weight with its target, reads its taps, and may outlive it."""
    subject.need(TAPS)
    rng = np.random.default_rng(0)
    table = random_weight("Q8_0", (96, 128), rng, deviation=1)
    first, second = GraphBuilder(), GraphBuilder()
    first.tap(x := first.embed(table))
    target = subject.program(first.finish(first.linear(x, Linear(table))))
    drafter = subject.program(second.finish(second.linear(second.input("x", 128), Linear(table))))

    alone = subject.backend.size([drafter], subject.settings)[0]
    beside = subject.backend.size([target, drafter], subject.settings)[1]
    expect(alone.weights.total >= table.nbytes, "the footprint leaves out a weight")
    expect(beside.weights.total < table.nbytes, "the footprint counts a shared weight twice")

    wanted = table.floats()[[9, 7]] @ table.floats().T
    with subject.open() as device:
        with contextlib.closing(device.load(target)) as runner:
            reader = Driver(device.load(drafter), drafter)
            taps = Driver(runner, target).forward(Feed([7, 8, 9])).taps
            assert taps is not None
            got = reader.run(blank(2), inputs={"x": taps.take([2, 0])}).result
            expect_close(got, wanted, INT8, "with the target's taps")
        with contextlib.closing(reader.runner):
            got = reader.run(blank(2), inputs={"x": table.floats()[[9, 7]]}).result
            expect_close(got, wanted, INT8, "after the target has closed")


def custom(subject: Subject) -> None:
    """On the host, a plugin's op with no kernel runs through its reference."""
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x = graph.input("x", 64)
    normed = graph.norm(x, uniform(rng, 0.5, 1.5, 64))
    out = graph.emit(ops.Custom, 64, name="maximum", inputs=(x, normed), reference=np.maximum)
    out = graph.norm(out, uniform(rng, 0.5, 1.5, 64))
    subject.compare(graph.finish(out), row_wise(normal(rng, 40, 64)), HALF, **LIMITS)


def checks(subject: Subject) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    for type in sorted(subject.backend.weight_types):
        yield f"weights/{type}", partial(weight_type, type=type)
    for type, outputs, width in (
        ("F32", 1, 64),
        ("F32", 33, 7),
        ("F16", 5, 100),
        ("BF16", 70, 72),
        ("Q8_0", 1, 32),
        ("Q4_0", 1031, 96),
        ("Q4_K", 49, 17408),
        ("Q6_K", 4100, 512),
    ):
        shape = partial(odd_shapes, type=type, outputs=outputs, width=width)
        yield f"shapes/{type}-{outputs}x{width}", shape
    yield "ops/projections", projections
    yield "ops/rms-norm", partial(norm, centred=False)
    yield "ops/layer-norm", partial(norm, centred=True)
    for type in ("F16", "Q8_0", "Q4_K"):
        yield f"ops/silu-{type}", partial(feed_forward, type=type, activation="silu", gated=True)
    yield "ops/gelu", partial(feed_forward, type="F16", activation="gelu", gated=False)
    yield "ops/gelu-tanh", partial(feed_forward, type="F16", activation="gelu_tanh", gated=False)
    yield "ops/gated-gelu", partial(feed_forward, type="F32", activation="gelu_tanh", gated=True)
    yield "ops/embeddings-and-select", embeddings_and_select
    yield "ops/rows", rows
    yield "ops/two-programs", two_programs
    if subject.backend.name == HOST:
        yield "ops/custom", custom
    yield "experts/F16", partial(experts, type="F16", count=5, top_k=1, shared=False)
    yield "experts/Q8_0-of-256", partial(experts, type="Q8_0", count=256, top_k=8, shared=True)
    yield "experts/Q4_K", partial(experts, type="Q4_K", count=8, top_k=3, shared=False)
    yield "experts/IQ3_XXS", partial(experts, type="IQ3_XXS", count=6, top_k=2, shared=True)
