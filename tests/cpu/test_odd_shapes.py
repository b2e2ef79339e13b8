"""Shapes that no published model has: against the reference, and on any number of threads."""

from functools import partial

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bee_core.builtin.cpu._weights import available_isas
from bee_core.contracts import ops
from bee_core.contracts.weights import Weight
from bee_core.models.builder import GraphBuilder
from bee_core.models.rope import make_rope
from bee_core.testing.conformance.graphs import attention_graphs, delta_rule_graph, run_random
from bee_core.testing.conformance.state_checks import life
from bee_core.testing.conformance.subject import blank, random_tree
from bee_core.testing.conformance.tolerances import HALF, expect_close, expect_identical
from bee_core.testing.driver import drive
from bee_core.testing.reference import REFERENCE

isas = st.sampled_from(available_isas())
FLOAT = 1e-4  # Nothing is rounded to float16 on the way.


def compare(on_cpu, graphs, script, isa, tolerance, **options):
    def results(opened):
        with opened as driver:
            return script(driver, np.random.default_rng(0))

    wanted = results(drive(REFERENCE, graphs, **options))
    alone, shared = (results(on_cpu(graphs, threads, isa, **options)) for threads in (1, 3))
    for name in wanted:
        expect_close(alone[name], wanted[name], tolerance, name)
        expect_identical(shared[name], alone[name], f"{name} on three threads")


@st.composite
def attention_shapes(draw):
    kv_heads, head_dim = draw(st.integers(1, 3)), 2 * draw(st.integers(3, 45))
    channels = 2 * draw(st.integers(0, head_dim // 2))
    return attention_graphs(
        heads=kv_heads * draw(st.sampled_from([1, 2, 5, 7])),
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=make_rope(channels, 1e4, adjacent=draw(st.booleans())) if channels else None,
        gated=draw(st.booleans()),
        causal=draw(st.booleans()),
        window=draw(st.sampled_from([None, 1, 3, 130])),
    )


caches = st.one_of(
    st.fixed_dictionaries({"tail": st.sampled_from([5, 128, 200]), "spread": st.booleans()}),
    st.fixed_dictionaries({"recent": st.sampled_from([0, 1, 127, 300])}),
)


@settings(max_examples=25)
@given(attention_shapes(), caches, st.sampled_from([4, 121, 255, 379]), isas)
def test_attention(on_cpu, graphs, cache, length, isa):
    script = partial(life, trees=True, length=length)
    compare(on_cpu, graphs, script, isa, HALF, slots=2, **cache)


@settings(max_examples=6)
@given(st.sampled_from([2, 3, 50]), st.sampled_from([None, 700]), st.integers(1150, 1152), isas)
def test_sharing_out_a_long_context(on_cpu, heads, window, length, isa):
    def script(driver, rng):
        run = partial(run_random, driver, rng)
        run(blank(length), graph="store", role="prefill")
        run(blank(30, slot=1), graph="store")
        parents, _ = random_tree(rng, 128, 5)
        return {
            "wide tree": run(blank(128, parents=parents)),
            "beside a short sequence": run(blank(1, slot=1), blank(3, parents=[-1, 0, 0])),
            "step": run(blank(1)),
        }

    graphs = attention_graphs(heads, 1, 16, window=window)
    options = {"slots": 2, "context": 1300, "prefill_rows": length, "draft_rows": 128}
    compare(on_cpu, graphs, script, isa, HALF, **options)


@settings(max_examples=10)
@given(*(st.integers(1, most) for most in (2, 3, 40)), st.integers(8, 70), st.integers(1, 5), isas)
def test_delta_rule(on_cpu, key_heads, ratio, key_dim, value_dim, taps, isa):
    graph = delta_rule_graph(key_heads, key_heads * ratio, key_dim, value_dim, taps)
    compare(on_cpu, graph, partial(life, trees=True, length=70), isa, HALF, slots=2)


@settings(max_examples=15)
@given(
    st.integers(5, 90), st.integers(1, 300), st.sampled_from(["silu", "gelu", "gelu_tanh"]), isas
)
def test_row_wise_ops(on_cpu, width, hidden, activation, isa):
    rng, graph = np.random.default_rng(0), GraphBuilder()

    def weight(*shape):
        return Weight.from_array("weight", rng.standard_normal(shape) / np.sqrt(shape[-1]))

    def linear(rows, columns):
        return ops.Linear(weight(rows, columns), weight(rows))

    def bank(rows, columns):
        return ops.Linear(weight(7, rows, columns))

    def emit(kind, **fields):
        return graph.emit(kind, width, **fields)

    x = graph.input("x", width)
    normed = emit(
        ops.Norm, x=x, weight=weight(width), bias=weight(width), epsilon=1e-5, centred=True
    )
    many = tuple(ops.Value(width) for _ in range(10))  # More than one native product takes.
    graph.add(ops.MatMul(x=normed, linears=tuple(linear(width, width) for _ in many), out=many))
    graph.tap(many[9])
    plain = ops.Mlp(None, linear(hidden, width), linear(width, hidden), activation)
    x = emit(ops.FeedForward, x=many[0], mlp=plain, residual=many[8])
    banks = ops.Mlp(bank(hidden, width), bank(hidden, width), bank(width, hidden), activation)
    x = emit(ops.Experts, x=x, router=weight(7, width), experts=banks, top_k=3, shared=plain)

    def script(driver, rng):
        results = {}
        for rows, wanted in ((1, [0]), (150, [1, 2, 77, 149]), (9, range(9))):
            inputs = {"x": rng.standard_normal((rows, width))}
            output = driver.run(blank(rows), role="prefill", inputs=inputs, wanted=wanted)
            results |= {f"{rows} rows": output.result, f"taps of {rows} rows": output.taps}
        return results

    compare(on_cpu, graph.finish(emit(ops.Select, x=x)), script, isa, FLOAT)
