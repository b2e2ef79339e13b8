"""Attention and the delta rule against the reference, over the life of several sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np

from ...builtin.codecs.f16 import F16Format
from ...contracts.arrays import Bytes, Floats
from ...contracts.backend import REFERENCE_CODECS, TREES
from ...contracts.codec import PAGE_TOKENS, Hadamard
from ...contracts.program import Encoding
from ...models.rope import Scaling, make_rope
from ...page_parts import seeded_hadamard
from ..driver import Driver, Feed
from .check import may_refuse
from .graphs import attention_graphs, delta_rule_graph, random_inputs, run_random, uniform
from .subject import Subject, blank, chain, random_tree
from .tolerances import HALF, expect_finite

Results = Mapping[str, Floats]


def life(driver: Driver, rng: np.random.Generator, trees: bool, length: int = 250) -> Results:
    """Prefill, decode and verify across a page boundary, then restore and begin anew."""
    run = partial(run_random, driver, rng)
    results = {
        "first prefill": run(blank(3), role="prefill"),
        "second prefill": run(blank(length - 3), role="prefill"),
        "another slot": run(blank(5, slot=1)),
    }
    checkpoint = driver.save()
    for step in range(3):
        parents, path = random_tree(rng, 11, 3) if trees else (chain(4), [0, 1, 2, 3])
        feeds = (blank(2, slot=1), blank(len(parents), parents=parents))
        results[f"draft {step}"] = run(*feeds)
        driver.commit({0: path[: 4 - step]})
        results[f"rejected draft {step}"] = run(blank(2, parents=chain(2)))
        results[f"step {step}"] = run(blank(1), blank(1, slot=1))
    driver.restore(checkpoint, slot=1)
    results["restored"] = run(blank(9, slot=1), blank(1))
    driver.reset()
    results["new sequence"] = run(blank(6))
    return results


def _live(subject: Subject, graphs: Any, length: int = 250, **options: Any) -> None:
    script = partial(life, trees=TREES in subject.backend.features, length=length)
    subject.compare(graphs, script, HALF, slots=2, **options)


def attention(subject: Subject, **fields: Any) -> None:
    _live(subject, attention_graphs(**fields))


def unusual_attention(subject: Subject, **fields: Any) -> None:
    with may_refuse():
        attention(subject, **fields)


def pages(subject: Subject, length: int, **options: Any) -> None:
    _live(subject, attention_graphs(layers=3), length, **options)


def key_scales(subject: Subject) -> None:
    scales = np.exp(np.random.default_rng(0).uniform(-3, 3, (2, 2, 64))).astype(np.float32)
    _live(subject, attention_graphs(layers=2, rope=make_rope(64, 1e4)), key_scales=scales)


@attrs.frozen
class _MarkedFormat:
    """Scales what it stores, so that a read from the wrong side of the window rule shows."""

    head_dim: int
    basis: Hadamard
    nbytes: int = PAGE_TOKENS * 64 * 2

    def encode(self, values: Floats, skip: int) -> Bytes:
        return F16Format(self.head_dim).encode(values * (0.5 if skip else 0.75), skip)

    def decode(self, page: Bytes) -> Floats:
        return F16Format(self.head_dim).decode(page)


def reference_codec(subject: Subject, tail: int) -> None:
    """A codec without kernels: its basis, its `skip` and the window rule."""
    subject.need(REFERENCE_CODECS)
    keys, values = (Encoding("marked", _MarkedFormat(64, seeded_hadamard(n))) for n in (64, 32))
    _live(subject, attention_graphs(), 250 + tail, keys=keys, values=values, tail=tail)


def rope(subject: Subject, head_dim: int, **fields: Any) -> None:
    """Coordinates that differ on each axis, far from the cache index."""

    def script(driver: Driver, rng: np.random.Generator) -> Results:
        results = {}
        for role, count, base in (("prefill", 40, 0), ("decode", 9, 0), ("decode", 9, 200_000)):
            coordinates = base + rng.integers(0, 60, (count, 3), np.int32)
            feed = Feed([0] * count, coordinates=coordinates)
            results[f"{role} at {base}"] = run_random(driver, rng, feed, role=role)
        return results

    subject.compare(attention_graphs(head_dim=head_dim, **fields), script, HALF)


def long_context(subject: Subject) -> None:
    """Beyond any likely split of the keys, after the window has wrapped many times."""

    def script(driver: Driver, rng: np.random.Generator) -> Results:
        for _ in range(8):
            run_random(driver, rng, blank(509), graph="store", role="prefill")
        return {
            "prefill": run_random(driver, rng, blank(20), role="prefill"),
            "draft": run_random(driver, rng, blank(8, parents=chain(8))),
            "step": run_random(driver, rng, blank(1)),
        }

    subject.compare(attention_graphs(), script, HALF, context=4100)


def recent_cache(subject: Subject, tokens: int, **fields: Any) -> None:
    """A drafter's round: store what was accepted, then draft a block that is never committed."""

    def script(driver: Driver, rng: np.random.Generator) -> Results:
        run, results = partial(run_random, driver, rng), {}
        for step, count in enumerate((7, 30, 150, 1)):
            run(blank(count), graph="store", role="prefill")
            run(blank(3, slot=1), blank(2), graph="store")
            results[f"block {step}"] = run(blank(16, parents=chain(16)), blank(5, 1, chain(5)))
        driver.restore(driver.save(0), slot=1)
        results["restored"] = run(blank(4, slot=1))
        results["chain"] = run(blank(70), role="prefill")
        return results

    graphs = attention_graphs(rope=make_rope(64, 1e4), **fields)
    subject.compare(graphs, script, HALF, recent=tokens, slots=2)


def rewind(subject: Subject) -> None:
    def script(driver: Driver, rng: np.random.Generator) -> Results:
        run_random(driver, rng, blank(140), role="prefill")
        driver.reset(length=125)
        return {"rewound": run_random(driver, rng, blank(6))}

    subject.compare(attention_graphs(), script, HALF, recent=200)


def tower(subject: Subject) -> None:
    """A vision tower: no cache, every row sees every other, and heads of 72."""

    def script(driver: Driver, rng: np.random.Generator) -> Results:
        results = {}
        for count in (200, 12):
            driver.reset()
            results[f"{count} patches"] = run_random(driver, rng, blank(count), role="prefill")
        return results

    with may_refuse():
        subject.compare(attention_graphs(2, 2, 72, causal=False), script, HALF, recent=0)


def wild_values(subject: Subject) -> None:
    """Overflow is clamped and NaN is stored as zero, in the window and in pages."""

    def script(driver: Driver, rng: np.random.Generator) -> Results:
        inputs = random_inputs(driver, rng, 140)
        inputs["v0"][[2, 9, 10, 133], 5] = np.inf, -1e30, np.nan, 7e4
        inputs["k0"][[3, 11, 134]] = np.nan
        inputs["q"] /= 4  # Broad attention, so that every row feels the large values.
        result = driver.run(blank(140), role="prefill", inputs=inputs).result
        expect_finite(result, "prefill")
        return {"ordinary channels": np.delete(result, [5, 69], axis=1)}

    subject.compare(attention_graphs(), script, HALF, tail=0)


def delta_rule(subject: Subject, sizes: tuple[int, int, int, int, int]) -> None:
    _live(subject, delta_rule_graph(*sizes), length=140)


def unusual_delta_rule(subject: Subject, sizes: tuple[int, int, int, int, int]) -> None:
    with may_refuse():
        delta_rule(subject, sizes)


def checks(subject: Subject) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    rng = np.random.default_rng(0)
    for heads, kv_heads, size in ((9, 3, 64), (2, 2, 64), (7, 1, 128), (16, 1, 128), (6, 1, 256)):
        shape = partial(attention, heads=heads, kv_heads=kv_heads, head_dim=size)
        yield f"attention/{heads}-heads-on-{kv_heads}-of-{size}", shape
    for size in (32, 80, 96):
        yield f"attention/heads-of-{size}", partial(unusual_attention, head_dim=size)
    norms: dict[str, Any] = {
        name: uniform(rng, 0.5, 1.5, 128) for name in ("query_norm", "key_norm")
    }
    yield "attention/head-norms", partial(attention, head_dim=128, epsilon=0.1, **norms)
    yield "attention/gated", partial(attention, gated=True, rope=make_rope(16, 1e4))
    yield "attention/sliding", partial(attention, window=24)
    yield "attention/sliding-into-pages", partial(attention, window=200)
    yield "attention/key-scales", key_scales
    yield "attention/wild-values", wild_values
    yield "attention/long-context", long_context
    yield "attention/tower", tower

    yarn = Scaling(factor=4, extrapolation=1, original_context=4096)
    yield "rope/halves", partial(rope, head_dim=128, rope=make_rope(128, 1e6), **norms)
    yield "rope/adjacent", partial(rope, head_dim=64, rope=make_rope(64, 1e4, adjacent=True))
    yield "rope/yarn", partial(rope, head_dim=64, rope=make_rope(48, 1e4, scaling=yarn))
    yield "rope/axes", partial(rope, head_dim=256, rope=make_rope(64, 1e7, sections=(11, 11, 10)))

    yield "pages/tail-128", partial(pages, length=378)
    yield "pages/tail-128-spread", partial(pages, length=378, spread=True)
    yield "pages/tail-0", partial(pages, length=252, tail=0)
    yield "pages/tail-50-spread", partial(pages, length=300, tail=50, spread=True)
    yield "pages/saved-at-a-boundary", partial(pages, length=256, spread=True)
    yield "pages/reference-codec-tail-128", partial(reference_codec, tail=128)
    yield "pages/reference-codec-tail-6", partial(reference_codec, tail=6)

    yield "recent/causal", partial(recent_cache, tokens=100)
    yield "recent/bidirectional", partial(recent_cache, tokens=64, causal=False)
    yield "recent/sliding", partial(recent_cache, tokens=512, window=24)
    yield "recent/sliding-bidirectional", partial(recent_cache, tokens=40, window=9, causal=False)
    yield "recent/rewind", rewind

    yield "delta-rule/2-key-heads-for-6", partial(delta_rule, sizes=(2, 6, 128, 128, 4))
    yield "delta-rule/heads-of-64", partial(unusual_delta_rule, sizes=(3, 3, 64, 64, 4))
    yield "delta-rule/odd-sizes", partial(unusual_delta_rule, sizes=(1, 2, 24, 40, 2))
