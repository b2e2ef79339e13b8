"""A codec's kernels, seen through one backend's attention.

A kernel may order its bytes and break its ties as it likes. So it is judged by how much it
loses of the exact values, beside how much the codec's reference loses of the same ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from ...contracts.arrays import Floats, Ints
from ...contracts.backend import EXACT_PREFILL, TREES
from ...contracts.codec import PAGE_TOKENS, SINK_TOKENS, PageFormat
from ...contracts.ops import Graph
from ...contracts.program import Encoding
from ..driver import Driver, drive
from ..reference import REFERENCE
from ..reference_cache import round_trip
from ..reference_ops import change_basis, to_half
from .check import may_refuse
from .format_checks import HEAD_SIZES
from .graphs import attention_graphs, random_inputs
from .subject import Subject, blank, chain, normal, random_tree
from .tolerances import HALF, INT7, expect, expect_close, expect_finite, expect_identical, rms

# Two sound encoders differ by a few percent on samples of this size.
SLACK = 1.12
GROUP, KV_HEADS = 3, 2


def _expect_like_reference(lost: float, reference: float, what: str) -> None:
    most, least = math.hypot(SLACK * reference, INT7), reference / 2 - HALF
    fault = f"{what} loses {lost:.3g} of the signal where the reference loses {reference:.3g}"
    expect(lost <= most, fault)
    expect(lost >= least, f"{fault}, so it cannot be reading the pages")


def attention(
    subject: Subject, keys: str | Encoding, values: str | Encoding, head_dim: int
) -> None:
    """Ordinary attention over a page with a bias on its keys, as real models have."""

    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        inputs = random_inputs(driver, rng, PAGE_TOKENS + 56)
        inputs["k0"] += normal(rng, KV_HEADS * head_dim)
        parts = {"window": (0, 8), "": (8, 128), "prefill": (128, 168), "decode": (168, 184)}
        results = {}
        for name, (first, stop) in parts.items():
            results[name] = driver.run(
                blank(stop - first),
                role="prefill" if stop - first > 16 else "decode",
                graph="main" if name else "store",
                inputs={key: rows[first:stop] for key, rows in inputs.items()},
            ).result
        return results

    graphs = attention_graphs(GROUP * KV_HEADS, KV_HEADS, head_dim, scale=1.5 * head_dim**-0.5)
    with may_refuse():
        got, wanted = subject.both(graphs, script, keys=keys, values=values, tail=0)
    with drive(REFERENCE, graphs, tail=0) as driver:
        exact = script(driver, np.random.default_rng(1))
    expect_close(got["window"], wanted["window"], HALF, "the exact window")
    for role in ("prefill", "decode"):
        expect_finite(got[role], role)
        lost, reference = (rms(each[role] - exact[role], None) for each in (got, wanted))
        signal = rms(exact[role], None)
        _expect_like_reference(float(lost / signal), float(reference / signal), role)


class _Memory:
    """A cache whose values can be read back: a query that equals a key attends to it alone."""

    def __init__(self, tokens: int, head_dim: int) -> None:
        rng = np.random.default_rng(head_dim)
        self.keys = np.sign(normal(rng, tokens, KV_HEADS, head_dim))
        self.values = normal(rng, tokens, KV_HEADS, head_dim)
        self.values += normal(rng, KV_HEADS, head_dim) / 2
        self.values[:SINK_TOKENS] += 3  # Enough to show in a page's mean, were they not skipped.

    def write(self, driver: Driver, stop: int) -> None:
        rows = slice(driver.length(), stop)
        inputs = {"k0": self.keys[rows], "v0": self.values[rows]}
        flat = {name: heads.reshape(len(heads), -1) for name, heads in inputs.items()}
        driver.run(blank(stop - driver.length()), graph="store", role="prefill", inputs=flat)

    def read(self, driver: Driver, tokens: Ints, role: str = "decode") -> Floats:
        """The values of [rows, GROUP] tokens, as [rows, GROUP, KV_HEADS, head_dim]."""
        count, shape = len(tokens), self.keys[tokens].transpose(0, 2, 1, 3).shape
        inputs = {
            "q": self.keys[tokens].transpose(0, 2, 1, 3).reshape(count, -1),
            "k0": np.zeros((count, self.keys[0].size), np.float32),
            "v0": np.zeros((count, self.keys[0].size), np.float32),
        }
        result = driver.run(blank(count), role=role, inputs=inputs).result
        expect_finite(result, "values read back")
        return result.reshape(shape).transpose(0, 2, 1, 3)

    def reference_loss(self, page_format: PageFormat, page: int) -> Floats:
        """For each token of a page and each head, what the reference loses."""
        exact = self.values[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        with np.errstate(all="ignore"):
            stored = to_half(change_basis(page_format.basis, exact))
        return rms(round_trip(page_format, stored, 0 if page else SINK_TOKENS) - stored)


def _probing(head_dim: int, window: int | None = None) -> Mapping[str, Graph]:
    return attention_graphs(
        GROUP * KV_HEADS, KV_HEADS, head_dim, scale=128 / head_dim, window=window
    )


def values(subject: Subject, codec: str, head_dim: int) -> None:
    """Read back every token of two pages, one of them with the sinks."""
    memory = _Memory(2 * PAGE_TOKENS + 2, head_dim)
    tokens = np.arange(len(memory.keys), dtype=np.int32)
    with (
        may_refuse(),
        subject.drive(
            _probing(head_dim), keys=codec, values=codec, tail=0, draft_rows=96
        ) as driver,
    ):
        memory.write(driver, len(tokens))
        got = memory.read(driver, tokens.reshape(-1, GROUP)).reshape(memory.values.shape)
    lost, paged = rms(got - memory.values), slice(SINK_TOKENS, 2 * PAGE_TOKENS)
    exact = np.delete(tokens, paged)
    expect_close(got[exact], memory.values[exact], HALF, "the sinks and the open page")
    page_format = subject.registry.codecs[codec].format_for(head_dim, values=True)
    reference = np.concatenate([memory.reference_loss(page_format, page) for page in (0, 1)])[paged]
    _expect_like_reference(float(rms(lost[paged], None)), float(rms(reference, None)), "a page")
    worst, most = lost[paged].max(), math.hypot(1.5 * reference.max(), INT7)
    expect(worst <= most, f"token {lost.max(axis=1).argmax()} loses {worst:.3g}, over {most:.3g}")


def window_rule(subject: Subject, codec: str) -> None:
    """A page is read from the very row that the rule names, in either role."""
    memory, tokens = _Memory(380, 128), np.tile(np.array([127, 128, 255], np.int32), (8, 1))
    page_format = subject.registry.codecs[codec].format_for(128, values=True)
    reference = memory.reference_loss(page_format, 1)[[0, -1]]
    for role in ("decode", "prefill"):
        with subject.drive(_probing(128), keys=codec, values=codec, spread=True) as driver:
            memory.write(driver, 380)
            got = memory.read(driver, tokens, role)[:, 1:]
        wanted = memory.values[tokens][:, 1:]
        expect_close(got[:4], wanted[:4], HALF, f"{role} rows 380 to 383, on the window")
        lost = float(rms(got[4] - wanted[4], None))
        _expect_like_reference(lost, float(rms(reference, None)), f"{role} row 384")


def wild_tokens(subject: Subject, codec: str) -> None:
    """Zero, huge and non-finite tokens harm no other token of their page."""
    memory = _Memory(2 * PAGE_TOKENS, 128)
    page_format = subject.registry.codecs[codec].format_for(128, values=True)
    usual = float(rms(memory.reference_loss(page_format, 0)[4:], None))
    for heads in (memory.keys, memory.values):
        heads[5], heads[6], heads[7], heads[8, :, 3] = 0, np.nan, heads[7] * 1e30, np.inf
        heads[9], heads[10, :, 77], heads[11] = heads[9] * 2e4, -np.inf, heads[11] * 1e-30
        heads[PAGE_TOKENS:] = 0
    tokens = np.arange(32, 32 + 16 * GROUP, dtype=np.int32).reshape(-1, GROUP)
    for window in (2 * PAGE_TOKENS - 12, None):  # Unless it is hidden, a huge key wins fairly.
        with subject.drive(_probing(128, window), keys=codec, values=codec, tail=0) as driver:
            memory.write(driver, 2 * PAGE_TOKENS)
            got = memory.read(driver, tokens)
            memory.read(driver, tokens, "prefill")
        if window:
            lost = float(rms(got - memory.values[tokens], None))
            _expect_like_reference(lost, usual, "a page with wild tokens")


def invariance(subject: Subject, codec: str) -> None:
    """Rows that read many pages have the same bits alone, in a chain and in a tree."""
    rng, graphs = np.random.default_rng(0), attention_graphs(GROUP * KV_HEADS, KV_HEADS, 128)
    with subject.drive(graphs, keys=codec, values=codec, context=1100, draft_rows=48) as driver:
        for _ in range(2):
            inputs = random_inputs(driver, rng, 505, "store")
            driver.run(blank(505), graph="store", role="prefill", inputs=inputs)
        start, inputs = driver.save(), random_inputs(driver, rng, 48)

        def run(rows: Ints, parents: Ints | None = None, role: str = "decode") -> Floats:
            picked = {name: whole[rows] for name, whole in inputs.items()}
            return driver.run(blank(len(rows), 0, parents), role=role, inputs=picked).result

        order = np.arange(48, dtype=np.int32)
        alone = np.vstack([run(order[row : row + 1]) for row in range(24)])
        driver.restore(start)
        for count in (2, 5, 24):
            expect_identical(run(order[:count], chain(count)), alone[:count], f"a chain of {count}")
        if TREES in subject.backend.features:
            parents, path = random_tree(rng, 48, 19)
            rows = order[::-1].copy()
            rows[path] = order[:20]
            expect_identical(run(rows, parents)[path], alone[:20], "a path in a tree")
        if EXACT_PREFILL in subject.backend.features:
            expect_identical(run(order, role="prefill")[:24], alone, "prefill")


def checks(codec: str) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    for size in HEAD_SIZES:
        yield f"attention-{size}", partial(attention, keys=codec, values=codec, head_dim=size)
        yield f"values-{size}", partial(values, codec=codec, head_dim=size)
    if codec != "f16":
        yield "keys-alone", partial(attention, keys=codec, values="f16", head_dim=128)
        yield "values-alone", partial(attention, keys="f16", values=codec, head_dim=128)
    for check in (window_rule, wild_tokens, invariance):
        yield check.__name__.replace("_", "-"), partial(check, codec=codec)
