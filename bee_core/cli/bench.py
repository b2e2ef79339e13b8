"""`bee bench`: the speed of prefill, decoding and verifying, on random tokens."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, integer, text
from ..engine._tree import TokenTree
from ..engine.prompt import Prompt
from ..engine.target import Chunk, Target
from ..planning.assembly import Assembly
from ..plugins.registry import Registry
from . import bench_prompts, terminal


class Passes:
    """The engine's own passes, from one depth again and again. Each picks its greedy tokens."""

    def __init__(self, target: Target, width: int, depth: int) -> None:
        self._target = target
        self._slot = target.slots[0]
        self._width = width
        self._random = np.random.default_rng(0)
        self._depth = depth
        self._prompt = Prompt.join([self._tokens(target.limits.context)])
        self._upcoming: list[int] = []
        self.prefill(depth)
        self._pages = self._slot.pages.settled(depth)
        self._state = target.runner.save(0, depth) if depth else None

    def rate(self, work: Callable[[int], None], count: int) -> float:
        self._upcoming = self._tokens(count)
        self._slot.pages.reset(self._pages)
        self._slot.length = self._depth
        if self._state is not None:
            self._target.runner.restore(0, self._state)
        began = time.perf_counter()
        work(count)
        return count / (time.perf_counter() - began)

    def prefill(self, count: int) -> None:
        stop = self._slot.length + count
        while self._slot.length < stop:
            chunk = self._target.next_chunk(self._slot, self._prompt, stop, stop - 1)
            logits = self._target.forward("prefill", [chunk]).result
            if chunk.wanted and logits is not None:
                logits.top(1)

    def decode(self, count: int) -> None:
        for _ in range(count):
            self.verify(1)

    def verify(self, count: int) -> None:
        anchor, *drafts = (self._upcoming.pop() for _ in range(count))
        tree = TokenTree(anchor, count)
        tree.merge(drafts, None, 0, count, self._width)
        trees = [Chunk.of_tree(self._slot, tree)]
        logits = self._target.forward("decode", trees).result
        assert logits is not None
        logits.top(1)
        self._target.commit(trees, [range(count)])

    def _tokens(self, count: int) -> list[int]:
        return list(map(int, self._random.integers(0, self._width, count, np.int32)))


def run(settings: Settings) -> int:
    if settings["prompts"]:
        return bench_prompts.run(settings)
    results = _measure(settings)
    if settings["json"]:
        terminal.print_json(results)
    else:
        rows = [[r["test"], str(r["depth"]), f"{r['tokens_per_second']:.2f}"] for r in results]
        terminal.print_table(["test", "depth", "tokens/s"], rows, numbers=2)
    return 0


def _measure(settings: Settings) -> list[dict[str, Any]]:
    depth, rows = settings["depth"], settings["verify"]
    counts = {"pp": settings["n_prompt"], "tg": settings["n_gen"], "verify": rows}
    if not any(counts.values()):
        raise ConfigError("-p, -n and --verify are all 0, which leaves no test. Raise one.")
    context = depth + max(counts.values()) + 1
    if 0 < settings["ctx_size"] < context:
        raise ConfigError(
            f"These tests need a context of {context}. Raise or leave out --ctx-size."
        )
    settings = settings.replace(ctx_size=settings["ctx_size"] or context, ctx_checkpoints=1)
    assembly = Assembly.load(Registry.discover(), settings, max(rows, 1))
    with assembly.resources:
        target = Target(assembly.fitted.blueprint.program, assembly.runner)
        if rows - 1 > (deepest := target.slots[0].pages.max_depth(depth)):
            raise ConfigError(
                f"A chain at this depth has at most {deepest + 1} rows. Lower --verify."
            )
        passes = Passes(target, assembly.fitted.blueprint.sources.model.vocabulary_size, depth)
        works = {"pp": passes.prefill, "tg": passes.decode, "verify": passes.verify}
        results = []
        for name, count in counts.items():
            if count:
                # Untimed: a shape's first pass faults in memory, and its second captures a graph.
                for each in (count, count) if name == "verify" else (min(count, 2),):
                    passes.rate(works[name], each)
                rates = [passes.rate(works[name], count) for _ in range(settings["repetitions"])]
                rate = round(statistics.median(rates), 2)
                results.append(
                    {"test": f"{name}{count}", "depth": depth, "tokens_per_second": rate}
                )
    return results


COMMAND = Command(
    "bench",
    "Time prefill, decoding and verifying, or speculation on real prompts",
    run,
    options=(
        Option(("--n-prompt", "-p"), integer(0), 512, "tokens to prefill; 0 skips the test"),
        Option(("--n-gen", "-n"), integer(0), 128, "tokens to decode; 0 skips the test"),
        Option(("--verify",), integer(0, 1024), 8, "rows to verify at once; 0 skips the test"),
        Option(("--depth", "-d", "--n-depth"), integer(0), 0, "tokens in the cache beforehand"),
        Option(("--repetitions", "-r"), integer(1), 3, "runs of each test; the median counts"),
        Option(
            ("--prompts",), text, None, "time each strategy on the prompts in this file instead"
        ),
        *bench_prompts.OPTIONS,
        terminal.JSON,
    ),
    loads_engine=True,
)
