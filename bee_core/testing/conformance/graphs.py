"""Graphs of one stateful op on plain inputs, so that no other op's error hides its own."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.arrays import Floats
from ...contracts.weights import Weight
from ...models.builder import GraphBuilder
from ..driver import Driver, Feed
from .subject import normal


def uniform(rng: np.random.Generator, low: float, high: float, *shape: int) -> Weight:
    return Weight.from_array("uniform", rng.uniform(low, high, shape))


def attention_graphs(
    heads: int = 4, kv_heads: int = 2, head_dim: int = 64, layers: int = 1, **fields: Any
) -> dict[str, ops.Graph]:
    """The graph "main" attends, and the graph "store" only stores keys and values."""
    fields = {"scale": 2 * head_dim**-0.5, "kv_heads": kv_heads, "head_dim": head_dim} | fields
    shared = {name: fields[name] for name in fields.keys() & attrs.fields_dict(ops.StoreKeys)}
    main, store = GraphBuilder(), GraphBuilder()
    cached, out = kv_heads * head_dim, None
    for layer in range(layers):
        k, v = (main.input(f"{name}{layer}", cached) for name in "kv")
        # Each layer's output is the next one's query, so an error in any layer shows at the end.
        q = out or main.input("q", heads * head_dim * (2 if fields.get("gated") else 1))
        out = main.emit(
            ops.Attention, heads * head_dim, q=q, k=k, v=v, heads=heads, layer=layer, **fields
        )
        k, v = (store.input(f"{name}{layer}", cached) for name in "kv")
        store.add(ops.StoreKeys(k=k, v=v, layer=layer, **shared))
    return {"main": main.finish(out), "store": store.finish()}


def delta_rule_graph(
    key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int
) -> ops.Graph:
    rng, graph = np.random.default_rng(0), GraphBuilder()
    inner = value_heads * value_dim
    channels = 2 * key_heads * key_dim + inner
    out = graph.emit(
        ops.DeltaRule,
        inner,
        qkv=graph.input("qkv", channels),
        z=graph.input("z", inner),
        beta=graph.input("beta", value_heads),
        alpha=graph.input("alpha", value_heads),
        layer=0,
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=uniform(rng, -0.8, 0.8, channels, taps),
        decay=Weight.from_array("decay", -np.geomspace(0.005, 2, value_heads)),
        alpha_bias=uniform(rng, -1, 1, value_heads),
        norm=uniform(rng, 0.5, 1.5, value_dim),
        epsilon=1e-6,
    )
    return graph.finish(out)


def random_inputs(
    driver: Driver, rng: np.random.Generator, rows: int, graph: str = "main"
) -> dict[str, Floats]:
    inputs = [op for op in driver.program.graphs[graph].ops if isinstance(op, ops.Input)]
    return {op.name: normal(rng, rows, op.out.width) for op in inputs}


def run_random(
    driver: Driver, rng: np.random.Generator, *feeds: Feed, graph: str = "main", **options: Any
) -> Floats:
    """Run one batch on Gaussian inputs, and return its result."""
    inputs = random_inputs(driver, rng, sum(len(feed.tokens) for feed in feeds), graph)
    return driver.run(*feeds, graph=graph, inputs=inputs, **options).result
