"""`bee doctor --report`: one page about this hardware, which its owner can send back."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..contracts import ops
from ..contracts.backend import Backend
from ..contracts.codec import PAGE_TOKENS
from ..contracts.options import Settings
from ..contracts.weights import ArrayStorage
from ..models.builder import GraphBuilder
from ..planning import host_memory
from ..testing.conformance import Outcome
from ..testing.conformance.graphs import attention_graphs, random_inputs
from ..testing.conformance.subject import blank, chain
from ..testing.driver import Driver, drive, installed
from ..testing.random_weights import random_weight

ROWS = (1, 4, 8, 16)
WEIGHT_TYPES = ("F16", "Q8_0", "Q6_K", "Q4_K", "IQ4_XS", "IQ3_XXS", "MXFP4", "PQ2_0")
CACHE_TYPES = ("f16", "q8_0", "turbo4", "turbo3")
# Each pass must read several times more than any processor's cache holds.
MATRIX, WEIGHT_BYTES = (4096, 4096), 512 << 20
DEPTH, LAYERS = 16384, 8
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
ROUNDS, PREFILL_ROWS, MOST_FAULTS = 5, 512, 20


@attrs.frozen
class Timing:
    kernel: str
    nbytes: int
    seconds: list[float]  # For each of ROWS.

    @property
    def rate(self) -> float:
        return self.nbytes / self.seconds[0]


def page(backend: Backend, settings: Settings, device: str, outcomes: Sequence[Outcome]) -> str:
    """It names no path, user or host."""
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    lines = [
        f"# Bee {importlib.metadata.version('bee-core')} on {device}",
        "",
        f"{platform.platform()}, {host_memory.total_bytes() / 2**30:.0f} GiB of memory, "
        f"Python {platform.python_version()}.",
        "",
        "## Checks",
        "",
        f"{passed} passed, {len(failed)} failed, {len(outcomes) - passed - len(failed)} skipped.",
        "",
        *(f"- `{each.name}`: {_impersonal(each.detail)}" for each in failed[:MOST_FAULTS]),
        *_kernel_lines(backend, settings),
    ]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


def _impersonal(detail: str) -> str:
    """A folder's name may hold spaces, so all from a line's first path to its last slash goes."""
    return " ".join(re.sub(r"(?<![\w.])~?/.*/", "<path>/", detail).split())[:300]


def _kernel_lines(backend: Backend, settings: Settings) -> Iterator[str]:
    yield from ("", "## Kernels", "")
    weights = [kind for kind in WEIGHT_TYPES if kind in backend.weight_types]
    caches = [codec for codec in CACHE_TYPES if (codec, backend.name) in installed().kernels]
    work = [*((_matmul, kind) for kind in weights), *((_attention, codec) for codec in caches)]
    timings = []
    for measure, name in work:
        try:
            timings.append(measure(backend, settings, name))
        except Exception as fault:  # The page matters most on a machine where something fails.
            yield f"- {name} could not be timed: {_impersonal(str(fault))}"
    yield from ("", *_table(timings))


def _table(timings: Sequence[Timing]) -> Iterator[str]:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    best = max((timing.rate for timing in timings), default=0)
    yield row(["Kernel", "GB/s", "Share", *(f"{rows} rows" for rows in ROWS[1:])])
    yield row(["---", *["---:"] * (len(ROWS) + 1)])
    for each in timings:
        costs = (f"{seconds / each.seconds[0]:.2f}" for seconds in each.seconds[1:])
        yield row([each.kernel, f"{each.rate / 1e9:.1f}", f"{each.rate / best:.0%}", *costs])
    yield ""
    yield (
        f"Random weights; attention over {DEPTH:,} tokens, {HEADS} heads on {KV_HEADS} of "
        f"{HEAD_DIM}; the best of {ROUNDS} passes. GB/s is for one row, and its share is of the "
        "best rate here. The last columns are the cost of verifying, in plain steps."
    )


def _matmul(backend: Backend, settings: Settings, kind: str) -> Timing:
    weight, graph = random_weight(kind, MATRIX, np.random.default_rng(0)), GraphBuilder()
    x, count = graph.input("x", MATRIX[1]), -(-WEIGHT_BYTES // weight.nbytes)
    for _ in range(count):
        copy = attrs.evolve(weight, storage=ArrayStorage(weight.bytes().reshape(-1).copy()))
        x = graph.linear(x, ops.Linear(copy))
    with drive(backend, graph.finish(x), settings=settings, prefill_rows=max(ROWS)) as driver:
        return Timing(f"matmul, {kind}", count * weight.nbytes, _seconds(driver))


def _attention(backend: Backend, settings: Settings, codec: str) -> Timing:
    graphs = attention_graphs(HEADS, KV_HEADS, HEAD_DIM, LAYERS)
    options: dict[str, Any] = {"keys": codec, "values": codec, "context": DEPTH + max(ROWS)}
    with drive(backend, graphs, settings=settings, tail=0, **options) as driver:
        inputs = random_inputs(driver, np.random.default_rng(0), PREFILL_ROWS, "store")
        while driver.length() < DEPTH:
            driver.run(blank(PREFILL_ROWS), graph="store", role="prefill", inputs=inputs)
        nbytes = DEPTH // PAGE_TOKENS * driver.program.page_bytes()
        return Timing(f"attention, {codec}", nbytes, _seconds(driver))


def _seconds(driver: Driver) -> list[float]:
    """The first passes of a shape lower and record it, which taking the best leaves out."""
    best = []
    for rows in ROWS:
        inputs, times = random_inputs(driver, np.random.default_rng(0), rows), []
        for _ in range(ROUNDS):
            batch = driver.batch(blank(rows, parents=chain(rows)), inputs=inputs)
            began = time.perf_counter()
            result = driver.runner.forward(batch).result
            assert result is not None
            result.numpy()
            times.append(time.perf_counter() - began)
        best.append(min(times))
    return best
