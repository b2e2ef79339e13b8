"""Experts that the host and the card share, through core's placement."""

import attrs
import numpy as np
import pytest

from bee_core import Engine
from bee_core.contracts.ops import Experts, Linear, Mlp, Value
from bee_core.contracts.program import Limits, RecentCache
from bee_core.contracts.weights import Weight
from bee_core.models.builder import GraphBuilder
from bee_core.planning import staged_runner
from bee_core.planning.placement import Placement
from bee_core.planning.split_experts import Slots
from bee_core.testing.conformance.golden import GOLDEN
from bee_core.testing.driver import Driver, Feed, drive, installed
from bee_core.testing.random_weights import random_weight
from bee_core.testing.reference import REFERENCE

EXPERTS, WIDTH = 8, 256


def experts_op(rng, x, form):
    """The first columns of `x` are the logits. Rows of 40 are padded on the card."""

    def matrix(*shape):
        return random_weight("F16", shape, rng, deviation=shape[-1] ** -0.5)

    def bank(weight):
        biases = Weight.from_array("bias", rng.uniform(-1, 1, weight.shape[:2]))
        return Linear(weight, biases if form == "biased" else None)

    fused = matrix(EXPERTS, 80, WIDTH)
    gate, up = (bank(fused.slice_expert_rows(at, at + 40)) for at in (0, 40))
    routed = Mlp(gate, up, bank(matrix(EXPERTS, WIDTH, 40)))
    router = Weight.from_array("router", np.eye(EXPERTS, WIDTH))
    op = Experts(x=x, router=router, experts=routed, top_k=3, residual=x, out=Value(WIDTH))
    if form == "biased":
        return op
    shared = Mlp(*(Linear(matrix(*shape)) for shape in ((40, WIDTH), (40, WIDTH), (WIDTH, 40))))
    return attrs.evolve(op, shared=shared, shared_gate=matrix(1, WIDTH), sigmoid=True)


@pytest.mark.parametrize(("form", "slots"), [("shared", 0), ("shared", 3), ("biased", 3)])
def test_every_batch_gives_the_whole_op_while_the_cache_changes(cuda, form, slots):
    rng, builder = np.random.default_rng(0), GraphBuilder()
    op = experts_op(rng, builder.input("x", WIDTH), form)
    builder.add(op)
    graph, host = builder.finish(op.out), installed().backends["cpu"]
    placement = Placement(
        cuda, host, None, frozenset({op}), {op.experts.up.weight: Slots(op, slots)}
    )
    stages = placement.stages(graph, Limits(1, 1024, 128, 8, 128), lambda *_: RecentCache(0))
    devices = [stage.backend.open(installed().settings()) for stage in stages]
    runners = [device.load(stage.program) for device, stage in zip(devices, stages, strict=True)]
    runner = staged_runner.join(stages, runners)
    placed = Driver(runner, stages[-1].program)

    def check(role, rows, favourites):
        x = rng.standard_normal((rows, WIDTH), np.float32)
        x[:, :EXPERTS] = rng.permutation(EXPERTS) / 8
        x[:, favourites] += 2
        with drive(REFERENCE, graph) as whole:
            wanted = whole.run(Feed([0] * rows), inputs={"x": x}).result
        got = placed.run(Feed([0] * rows), role=role, inputs={"x": x}).result
        assert np.abs(got - wanted).max() < 0.01 * (wanted - x).std()

    for rows in (1, 8, 1, 8, 8, 8, 1):
        check("decode", rows, [5, 6, 7])
    if slots:
        runner.expert_cache.hits = 0
        check("decode", 1, [5, 6, 7])
        assert runner.expert_cache.hits == 3
    for role, rows in (("decode", 1), ("decode", 4), ("prefill", 9)):
        check(role, rows, [0, 3, 6])
    for device in devices:
        device.close()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3moe", "qwen35moe"])
@pytest.mark.parametrize(
    "placement",
    [
        {"cpu_moe": True},
        {"n_cpu_moe": 1, "moe_cache_mib": 1},
        {"override_tensor": [r"blk\.1\.ffn_.*_exps=CPU,attn_output=CPU"]},
        {"gpu_layers": 1},
        {"gpu_layers": 1, "op_offload": False},
    ],
    ids=str,
)
def test_golden_logits_hold_under_every_placement(shared, cuda, family, placement):
    path = shared / "fixtures" / f"{family}.gguf"
    recorded = np.load(path.with_suffix(".npz"))
    tokens, wanted = recorded["tokens"][:12].tolist(), recorded["logits"][:12]
    registry = attrs.evolve(installed(), backends={**installed().backends, "cuda": cuda})
    settings = registry.settings(model=str(path), backend="cuda", ctx_size=256, **placement)
    with Engine(settings, registry) as engine:
        streamed = engine.logits(tokens)
        (piece,) = engine.stream(tokens, max_tokens=1, top_logprobs=5, cache_prompt=False)
    np.testing.assert_allclose(streamed, wanted, atol=GOLDEN, rtol=0)
    # A short prompt shares a decode batch, for which the host multiplies.
    likeliest, logprobs = zip(*piece.top_logprobs, strict=True)
    expected = wanted[-1] - np.logaddexp.reduce(wanted[-1])
    np.testing.assert_allclose(logprobs, expected[list(likeliest)], atol=GOLDEN, rtol=0)
