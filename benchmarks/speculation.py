"""What speculation is worth on real models, and that it leaves their text alone.

    python benchmarks/speculation.py edit          CopySpec on a file edit, SmolLM2-1.7B
    python benchmarks/speculation.py draft-model   SmolLM2-135M drafting for 1.7B
    python benchmarks/speculation.py always-wrong  A slow, useless drafter under `profit`
    python benchmarks/speculation.py categories --prompts spec-bench.jsonl --spec-type dflash
    python benchmarks/speculation.py same-text --prompts spec-bench.jsonl --spec-type dflash
    python benchmarks/speculation.py rivals --prompts spec-bench.jsonl

`rivals` gives each prompt to DFlash, CopySpec, both together and any `--fixed-depths` of DFlash.
The last three run SmolLM2-135M, and DFlash is the drafter that ships with Bee.

The plain engine and the speculating one take turns, a few tokens at a time, so that both meet the
same load and clock speed. Rates are of decoding; the end-to-end speed-up adds the prompt's pass.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from bee_core import Engine, hookimpl
from bee_core.cli.bench_prompts import sample
from bee_core.contracts.strategy import Budget, DraftRequest, Proposal, StrategyPlan, StrategyType
from bee_core.files import ListedPrompt, read_prompts
from bee_core.loading.hub import fetch_model

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = Path(__file__).parent.parent / "plugins/spec_dflash/drafters/smollm2-135m-instruct.gguf"
TURN = 32  # Tokens.
MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}
EDIT = '''Rename the variable `items` to `stock` in this file. Reply with the whole file.

```python
class Inventory:
    """Counts of the goods in one warehouse."""

    def __init__(self):
        self.items = {}

    def add(self, name, count=1):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count=1):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough {name}")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def report(self):
        lines = [f"{name}: {count}" for name, count in sorted(self.items.items())]
        return "\\n".join(lines)
```'''
REQUESTS = [
    ListedPrompt("Write a Python function that merges two sorted lists.", "code"),
    ListedPrompt(
        "Pens cost $3 and pads $5. What do 4 pens and 6 pads cost? Show each step.", "maths"
    ),
    ListedPrompt("Describe a walk along the coast in winter.", "prose"),
]


@attrs.define
class Race:
    """Totals over some replies."""

    plain_seconds: float = 0.0
    seconds: float = 0.0
    plain_prompt_seconds: float = 0.0
    prompt_seconds: float = 0.0
    tokens: int = 0
    steps: float = 0
    drafted: float = 0
    accepted: float = 0
    replies: int = 0
    same: int = 0

    def run(self, plain: Engine, fast: Engine, prompt: str, **options: Any) -> None:
        chat = [{"role": "user", "content": prompt}]
        streams, waits = [], []
        for engine in (plain, fast):
            began = time.perf_counter()
            streams.append(engine.stream(chat, cache_prompt=False, **options))
            next(streams[-1])
            waits.append(time.perf_counter() - began)
        self.plain_prompt_seconds += waits[0]
        self.prompt_seconds += waits[1]
        seconds, taken = [0.0, 0.0], [TURN]
        while any(taken):
            taken = []
            for side, stream in enumerate(streams):
                began = time.perf_counter()
                taken.append(sum(next(stream, None) is not None for _ in range(TURN)))
                seconds[side] += time.perf_counter() - began
        expected, result = (stream.result for stream in streams)
        self.plain_seconds += seconds[0]
        self.seconds += seconds[1]
        self.tokens += len(result.tokens) - 1
        self.steps += result.timings["verify_steps"]
        self.drafted += result.timings.get("draft_n", 0)
        self.accepted += result.timings.get("draft_n_accepted", 0)
        self.replies += 1
        self.same += result.tokens == expected.tokens

    def __str__(self) -> str:
        plain_whole = self.plain_seconds + self.plain_prompt_seconds
        return (
            f"{self.tokens / self.plain_seconds:6.1f} -> {self.tokens / self.seconds:6.1f} tokens/s"
            f"  {self.plain_seconds / self.seconds:.3f}x"
            f"  end to end {plain_whole / (self.seconds + self.prompt_seconds):.3f}x"
            f"  {self.tokens / self.steps:5.2f} tokens/step"
            f"  accepted {self.accepted:.0f}/{self.drafted:.0f}"
            f"  same text {self.same}/{self.replies}"
        )


def warm_up(*engines: Engine) -> None:
    """The first passes pay for page faults and kernels."""
    for engine in engines:
        engine.generate(EDIT, max_tokens=8, cache_prompt=False)


class AlwaysWrong:
    """A plugin whose every draft takes `seconds` and is rejected."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    @hookimpl
    def bee_strategies(self) -> list[StrategyType]:
        plan = StrategyPlan(lambda runner: self, Budget(16))
        return [StrategyType("always-wrong", "wastes time", lambda context: plan)]

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal]:
        until = time.perf_counter() + self._seconds
        while time.perf_counter() < until:
            pass
        return [Proposal([3] * request.budget.depth) for request in requests]  # A control token.

    def observe(self, *arguments: Any) -> None:
        pass

    def save(self, slot: int) -> None:
        pass

    def restore(self, *arguments: Any) -> None:
        pass


class Benchmarks:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments

    def edit(self) -> Iterator[tuple[str, Race]]:
        prompts = [ListedPrompt(EDIT, "file edit")]
        yield from self._races(self._large(), prompts, 320, self._strategy())

    def draft_model(self) -> Iterator[tuple[str, Race]]:
        yield from self._races(self._large(), REQUESTS, 160, {"spec_draft_model": self._small()})

    def always_wrong(self) -> Iterator[tuple[str, Race]]:
        with self._load(self._small()) as engine:
            step = engine.generate("Once", max_tokens=32).timings["predicted_per_token_ms"] / 1000
        for cost in (1, 4):
            wrong = {"plugins": [AlwaysWrong(cost * step)], "spec_type": "always-wrong"}
            prompts = [ListedPrompt(each.text, f"a draft costs {cost} steps") for each in REQUESTS]
            yield from self._races(self._small(), prompts, 768, wrong, ignore_eos=True)

    def categories(self) -> Iterator[tuple[str, Race]]:
        tokens = self._arguments.tokens
        yield from self._races(self._small(), self._chosen_prompts(), tokens, self._strategy())

    def rivals(self) -> Iterator[tuple[str, str]]:
        dflash = {"spec_type": "dflash", "spec_draft_model": DRAFTER}
        rivals = {"both": dflash | {"spec_type": "dflash,copyspec"}, "dflash": dflash}
        rivals["copyspec"] = {"spec_type": "copyspec"}
        for depth in self._arguments.fixed_depths:
            rivals[f"fixed {depth}"] = dflash | {
                "spec_dm_adaptive": False,
                "spec_draft_n_max": depth,
            }
        asked = {"temperature": 0, "max_tokens": self._arguments.tokens, "cache_prompt": False}
        spent, order = defaultdict[str, Counter[str]](Counter), random.Random(0)
        with contextlib.ExitStack() as loaded:
            engines = {
                name: loaded.enter_context(self._load(self._small(), **options))
                for name, options in rivals.items()
            }
            warm_up(*engines.values())
            for text, category in self._chosen_prompts():
                for name in order.sample(list(engines), len(engines)):
                    result = engines[name].generate([{"role": "user", "content": text}], **asked)
                    spent[category][name] += round(1000 * result.timings["predicted_ms"])
        for category, times in spent.items():
            shares = (
                f"{name} {min(times.values()) / each:.1%}" for name, each in sorted(times.items())
            )
            yield category, f"of the best rate: {', '.join(shares)}"

    def same_text(self) -> Iterator[tuple[str, Race]]:
        """Drafts are always on, and a short tail puts encoded pages under most replies."""
        prompts = sorted(self._prompts(), key=lambda prompt: abs(len(prompt.text) - 450))[:50]
        strategy = self._strategy() | {"spec_dm_adaptive": False}
        for cache in ("f16", "turbo3"):
            options = {"cache_type_k": cache, "cache_type_v": cache, "kv_tail_tokens": 16}
            races = {0.0: Race(), 0.8: Race()}
            with (
                self._load(self._small(), **options) as plain,
                self._load(self._small(), **options, **strategy) as fast,
            ):
                for seed, prompt in enumerate(prompts):
                    for temperature, race in races.items():
                        race.run(plain, fast, prompt.text, temp=temperature, seed=seed, predict=32)
            yield from ((f"{cache}, temperature {t}", race) for t, race in races.items())

    def _races(
        self,
        model: Path,
        prompts: Sequence[ListedPrompt],
        tokens: int,
        strategy: dict[str, Any],
        **options: Any,
    ) -> Iterator[tuple[str, Race]]:
        races: defaultdict[str, Race] = defaultdict(Race)
        with self._load(model) as plain, self._load(model, **strategy) as fast:
            warm_up(plain, fast)
            for text, category in prompts:
                races[category].run(plain, fast, text, temperature=0, max_tokens=tokens, **options)
        yield from races.items()

    def _strategy(self) -> dict[str, Any]:
        names = self._arguments.spec_type
        strategy = {"spec_type": names, "spec_dm_adaptive": not self._arguments.fixed}
        strategy["spec_draft_n_max"] = self._arguments.depth
        return strategy | ({"spec_draft_model": DRAFTER} if "dflash" in names else {})

    def _load(self, model: Path, **options: Any) -> Engine:
        stated = {name: vars(self._arguments)[name] for name in ("threads", "backend", "reasoning")}
        return Engine.load(model, ctx_size=4096, **stated, **options)

    def _prompts(self) -> list[ListedPrompt]:
        """Spec-Bench counts MT-Bench's eight kinds of question as one category."""
        if not self._arguments.prompts:
            raise SystemExit("This benchmark needs --prompts.")
        prompts = read_prompts(self._arguments.prompts)
        return [
            ListedPrompt(text, "mt_bench" if kind in MT_BENCH else kind) for text, kind in prompts
        ]

    def _chosen_prompts(self) -> list[ListedPrompt]:
        only, each = self._arguments.only, self._arguments.each
        return sample([p for p in self._prompts() if not only or p.category in only], each)

    def _small(self) -> Path:
        return Path(self._arguments.small or fetch_model(SMALL))

    def _large(self) -> Path:
        return Path(self._arguments.large or fetch_model(LARGE))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ["edit", "draft-model", "always-wrong", "categories", "same-text", "rivals"]
    parser.add_argument("benchmark", choices=names)
    parser.add_argument("--small", help=f"a GGUF file in place of {SMALL}")
    parser.add_argument("--large", help=f"a GGUF file in place of {LARGE}")
    parser.add_argument("--spec-type", default="copyspec", help="such as auto, or dflash,ddtree")
    parser.add_argument("--fixed", action="store_true", help="always draft the whole budget")
    parser.add_argument("--depth", type=int, default=16, help="the longest draft")
    parser.add_argument("--fixed-depths", type=int, nargs="*", default=[], help="for `rivals`")
    parser.add_argument("--only", action="append", help="a category to keep")
    parser.add_argument("--each", type=int, default=0, help="prompts of each category (0: all)")
    parser.add_argument("--tokens", type=int, default=256, help="the longest reply")
    parser.add_argument("--prompts", help="Spec-Bench's question.jsonl, or the like")
    parser.add_argument("--threads", type=int, default=-1)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--reasoning", default="auto", help="off, for a model that would think")
    arguments = parser.parse_args()
    for label, result in getattr(Benchmarks(arguments), arguments.benchmark.replace("-", "_"))():
        print(f"{label:26}{result}", flush=True)


if __name__ == "__main__":
    main()
