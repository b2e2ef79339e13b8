"""What a backend may declare beyond contract 1: the newer ops, each of `Op.needs`, and groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.arrays import Floats
from ...contracts.backend import CACHE_GROUPS, TAPS, TREES
from ...contracts.ops import Linear, Mlp
from ...contracts.weights import Weight
from ...models.builder import ExpertsBlock, GraphBuilder
from ...models.rope import make_rope
from ..driver import Driver, Feed
from ..random_weights import FLOAT_TYPES, random_weight
from ..reference_ops import route
from .graphs import attention_graphs, run_random, uniform
from .op_checks import LIMITS, random_linear, row_wise
from .state_checks import attention, life
from .subject import Subject, blank, chain, normal, random_tree
from .tolerances import HALF, INT8_TWICE, expect_identical

WIDTH = 200  # No multiple of any vector's length.


def elementwise(subject: Subject, function: ops.Function) -> None:
    """With each kind of operand, and a matmul to read the outcome as kernels may want it."""
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x, y = graph.input("x", WIDTH), graph.input("y", WIDTH)
    if function == "slice":
        out = graph.slice(graph.slice(x, 3, 190), 24, 160)
    elif function == "concatenate":
        out = graph.concatenate(x, graph.concatenate(graph.slice(y, 0, 8), y))
    else:
        out = graph.elementwise(function, x, y)
        for operand in (uniform(rng, 0.5, 1.5, WIDTH), uniform(rng, 0.5, 1.5, 1), 1.25):
            out = graph.concatenate(out, graph.elementwise(function, x, operand))
    out = graph.concatenate(out, graph.linear(out, random_linear(rng, "F16", 40, out.width)))
    script = row_wise(normal(rng, 40, WIDTH) * 2, y=uniform(rng, 0.1, 3, 40, WIDTH).floats())
    subject.compare(graph.finish(out), script, HALF, **LIMITS)


def hadamard(subject: Subject, size: int, reordered: bool) -> None:
    rng, graph, width = np.random.default_rng(0), GraphBuilder(), 3 * size
    before, after = rng.choice(np.array([-1, 1], np.float32), (2, width))
    out = graph.emit(
        ops.HadamardTransform,
        width,
        x=graph.input("x", width),
        size=size,
        signs_before=before,
        signs_after=after,
        order=rng.permutation(width).astype(np.int32) if reordered else None,
    )
    out = graph.linear(out, random_linear(rng, "F16", width, width), residual=out)
    subject.compare(graph.finish(out), row_wise(normal(rng, 40, width)), HALF, **LIMITS)


def convolve(subject: Subject) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x, dynamic = graph.input("x", 96), graph.input("dynamic", 3 * 6)
    first = graph.emit(ops.Convolve, 96, x=x, dynamic=dynamic, base=uniform(rng, -1, 1, 3, 96))
    fields = {"x": graph.linear(first, random_linear(rng, "F16", 96, 96)), "residual": x}
    out = graph.emit(ops.Convolve, 96, dynamic=dynamic, base=uniform(rng, -1, 1, 3, 96), **fields)

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        feeds = blank(8, 0, chain(8)), blank(2, 1, chain(2)), blank(5, 2)
        return {"three segments": run_random(driver, rng, *feeds)}

    subject.compare(graph.finish(out), script, HALF, slots=3)


def norm_residual(subject: Subject) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x, y = graph.input("x", WIDTH), graph.input("y", WIDTH)
    out = graph.norm(x, uniform(rng, 0.5, 1.5, WIDTH), residual=y)
    script = row_wise(normal(rng, 40, WIDTH) * 9, y=normal(rng, 40, WIDTH))
    subject.compare(graph.finish(out), script, HALF, **LIMITS)


def second_table(subject: Subject) -> None:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    first = graph.embed(random_weight("F16", (50, 64), rng, deviation=1))
    second = graph.embed(random_weight("Q8_0", (50, 96), rng, deviation=1), placeholder=7)

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        feed = Feed([3, -1, -1, 49, 0])
        return {
            role: driver.run(feed, role=role, embeddings=normal(rng, 2, 64)).result
            for role in ("prefill", "decode")
        }

    subject.compare(graph.finish(graph.concatenate(first, second)), script, HALF)


def offload(subject: Subject) -> None:
    """Twice in one graph, the second time after Select, and again as a recorded pass would be."""
    subject.need(TAPS)
    rng, graph = np.random.default_rng(0), GraphBuilder()
    x = graph.input("x", 64)
    normed = graph.norm(x, uniform(rng, 0.5, 1.5, 64))
    total, half, last = ops.Value(64), ops.Value(32), ops.Value(64)
    graph.add(ops.Offload(name="first", inputs=(x, normed), out=(total, half)))
    graph.tap(half)
    selected = graph.select(graph.linear(total, random_linear(rng, "F16", 64, 64), residual=x))
    graph.add(ops.Offload(name="second", inputs=(selected,), out=(last,)))

    def on_host(name: str, inputs: Sequence[Floats]) -> list[Floats]:
        return (
            [inputs[0] + inputs[1], inputs[1][:, :32].copy()] if name == "first" else [-inputs[0]]
        )

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        results: dict[str, Floats] = {}
        for step, role in enumerate(("prefill", "decode", "decode", "decode")):
            inputs = {"x": normal(rng, 5, 64)}
            both = driver.run(blank(5), role=role, inputs=inputs, wanted=[1, 4], offload=on_host)
            results |= {f"pass {step}": both.result, f"taps {step}": both.taps}
        return results

    subject.compare(graph.finish(last), script, HALF)


def experts(subject: Subject, type: str, family: str) -> None:
    """Routing and arithmetic in one of three published forms."""
    rng, graph, count, width = np.random.default_rng(0), GraphBuilder(), 6, 256

    def bank(outputs: int, inputs: int, gain: float) -> Linear:
        linear = random_linear(rng, type, count, outputs, inputs, gain=gain)
        return Linear(linear.weight, uniform(rng, -1, 1, count, outputs) if biased else None)

    biased = family == "biased"
    mlp = Mlp(bank(96, width, 4), bank(96, width, 4), bank(width, 96, 1))
    fields: dict[str, Any] = {"expert_scales": uniform(rng, 0.5, 2.5, count)}
    if biased:
        mlp = attrs.evolve(mlp, activation="clamped_swiglu")
        fields = {"router_bias": uniform(rng, -1, 1, count)}
    elif family == "sigmoid":
        fields |= {"sigmoid": True, "selection_bias": uniform(rng, -0.3, 0.3, count)}
    else:
        fused = bank(2 * 96, width, 2).weight
        gate, up = (Linear(fused.slice_expert_rows(start, start + 96)) for start in (0, 96))
        mlp = Mlp(gate, up, mlp.down, "gelu_tanh")
    router = Weight.from_array("router", normal(rng, count, width) / 16)
    block = ExpertsBlock(router=router, experts=mlp, top_k=2, **fields)
    x = graph.input("x", width)
    router_x = graph.input("y", width) if family == "fused" else None
    described = graph.finish(graph.feed_forward(x, block, router_x=router_x))

    # Keep the rows whose choice of experts survives a little noise.
    op, routed = described.ops[-1], normal(rng, 200, width)
    assert isinstance(op, ops.Experts)
    trials = [routed + normal(rng, 200, width) * 0.02 for _ in range(16)]
    chosen = np.sort([route(op, trial, Weight.floats)[0] for trial in trials], axis=-1)
    routed = routed[(chosen == chosen[0]).all(axis=(0, 2))][:100]
    script = row_wise(normal(rng, 100, width), y=routed) if router_x else row_wise(routed)
    subject.compare(described, script, HALF if type in FLOAT_TYPES else INT8_TWICE, **LIMITS)


def large_heads(subject: Subject, **fields: Any) -> None:
    subject.need(CACHE_GROUPS)
    attention(subject, **fields)


def mixed_layers() -> ops.Graph:
    """Sliding and full layers of two shapes, each shared by a later op."""
    graph, outputs = GraphBuilder(), []
    shapes = [(2, 64, 200), (1, 128, None), (2, 64, 200), (2, 64, 24)]
    stored = []
    for layer, (kv_heads, head_dim, window) in enumerate(shapes):
        q, k, v = (
            graph.input(f"{name}{layer}", heads * head_dim)
            for name, heads in (("q", 4), ("k", kv_heads), ("v", kv_heads))
        )
        sizes = {"heads": 4, "kv_heads": kv_heads, "head_dim": head_dim, "scale": head_dim**-0.5}
        out = ops.Value(q.width)
        stored.append(ops.Attention(q=q, k=k, v=v, layer=layer, window=window, out=out, **sizes))
    sharing = [
        attrs.evolve(op, q=op.out, store=False, out=ops.Value(op.out.width)) for op in stored[1:3]
    ]
    for op in stored + sharing:
        graph.add(op)
        outputs.append(op.out)
    joined = outputs[0]
    for out in outputs[1:]:
        joined = graph.concatenate(joined, out)
    return graph.finish(joined)


def groups(subject: Subject, length: int, **options: Any) -> None:
    subject.need(CACHE_GROUPS)
    script = partial(life, trees=TREES in subject.backend.features, length=length)
    subject.compare(mixed_layers(), script, HALF, slots=2, **options)


def group_key_scales(subject: Subject) -> None:
    rng = np.random.default_rng(0)
    shapes = [(op.kv_heads, op.head_dim) for op in subject.program(mixed_layers()).cache_layers()]
    scales = [np.exp(rng.uniform(-3, 3, shape)).astype(np.float32) for shape in shapes]
    groups(subject, 260, key_scales=scales)


def ring(subject: Subject) -> None:
    """A sliding group's pages wrap round, and a snapshot brings them back to another slot."""
    subject.need(CACHE_GROUPS)
    subject.need(TREES)
    graphs, codec = attention_graphs(2, 1, layers=2, window=330), subject.lossy_codec()
    options: dict[str, Any] = {"slots": 2, "context": 4096, "prefill_rows": 150, "spread": True}

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        def store(chunks: int) -> None:
            for _ in range(chunks):
                run_random(driver, rng, blank(150), graph="store", role="prefill")

        def go_on(slot: int) -> Floats:
            same = np.random.default_rng(2)
            parents, path = random_tree(same, 9, 3)
            rows = [run_random(driver, same, blank(9, slot, parents))]
            driver.commit({slot: path})
            return np.vstack([*rows, run_random(driver, same, blank(150, slot), role="prefill")])

        store(7)
        checkpoint, first = driver.save(), go_on(0)
        store(4)
        driver.restore(checkpoint, slot=1)
        expect_identical(go_on(1), first, "after a restore")
        return {"before the ring was overwritten": first, "after": go_on(0)}

    subject.compare(graphs, script, HALF, **options)
    with subject.drive(graphs, keys=codec, values=codec, **options) as driver:
        script(driver, np.random.default_rng(1))


def picture(subject: Subject) -> None:
    """A prefill batch whose rows all see one another, in a paged sliding layer."""
    subject.need(CACHE_GROUPS)
    causal, both_ways = (attention_graphs(window=200, causal=c)["main"] for c in (True, False))

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        run = partial(run_random, driver, rng, role="prefill")
        return {
            "text": run(blank(230)),
            "picture": run(blank(280), graph="picture"),
            "more text": run(blank(9)),
        }

    subject.compare({"main": causal, "picture": both_ways}, script, HALF)


def checks(subject: Subject) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    rng = np.random.default_rng(0)
    for function in get_args(ops.Function):
        yield f"elementwise/{function}", partial(elementwise, function=function)
    yield "ops/hadamard-64", partial(hadamard, size=64, reordered=True)
    yield "ops/hadamard-1024", partial(hadamard, size=1024, reordered=False)
    yield "ops/convolve", convolve
    yield "ops/norm-residual", norm_residual
    yield "ops/second-table", second_table
    yield "ops/offload", offload
    for type, family in (
        ("MXFP4", "biased"),
        ("F16", "biased"),
        ("F16", "sigmoid"),
        ("Q8_0", "fused"),
    ):
        yield f"experts/{family}-{type}", partial(experts, type=type, family=family)
    yield "attention/value-norm", partial(attention, value_norm=True, epsilon=0.1)
    yield "attention/sink-logits", partial(attention, sink_logits=uniform(rng, 0, 8, 4), window=140)
    scale = ops.PositionScale(strength=0.3, interval=32)
    yield "attention/position-scale", partial(attention, position_scale=scale)
    large: dict[str, Any] = {
        "heads": 8,
        "kv_heads": 1,
        "head_dim": 512,
        "rope": make_rope(512, 1e6),
    }
    yield "groups/heads-of-512", partial(large_heads, **large)
    yield "groups/mixed", partial(groups, length=378, spread=True)
    yield "groups/mixed-tail-0", partial(groups, length=252, tail=0)
    yield "groups/key-scales", group_key_scales
    yield "groups/ring", ring
    yield "groups/picture", picture
