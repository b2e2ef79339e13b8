"""`bee bench --prompts FILE`: what speculation is worth on real requests, by category.

Plain decoding and each strategy answer the same prompts, one engine after another, so that no
more memory is needed than for a normal run.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .. import progress
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, integer
from ..engine.engine import Engine
from ..engine.results import Result
from ..files import ListedPrompt, read_prompts
from ..plugins.registry import Registry
from . import terminal

OPTIONS = (
    Option(("--prompts-per-category",), integer(0), 0, "take so many of each category (0: all)"),
)
REPLY_TOKENS = 128
PLAIN, EVERYTHING = "none", "all"


def run(settings: Settings) -> int:
    prompts = sample(read_prompts(settings["prompts"]), settings.get("prompts_per_category", 0))
    rows = measure(Registry.discover(), settings, prompts)
    if settings.get("json"):
        terminal.print_json(rows)
    else:
        print_table(rows)
    return 0


def sample(prompts: Sequence[ListedPrompt], each: int) -> list[ListedPrompt]:
    """Evenly spaced prompts of every category."""
    categories: defaultdict[str, list[ListedPrompt]] = defaultdict(list)
    for prompt in prompts:
        categories[prompt.category].append(prompt)
    counts = [(group, min(each or len(group), len(group))) for group in categories.values()]
    return [group[n * len(group) // count] for group, count in counts for n in range(count)]


def measure(
    registry: Registry, settings: Settings, prompts: Sequence[ListedPrompt]
) -> list[dict[str, Any]]:
    """A row for each strategy and category. With several strategies, also one for them together."""
    defaults = {"temperature": 0.0, "seed": 0, "max_tokens": settings.get("n_gen") or REPLY_TOKENS}
    unstated = {name: value for name, value in defaults.items() if name not in settings.stated}
    settings = settings.replace(**unstated, cache_prompt=False)
    with Engine(settings, registry) as engine:
        if not engine.strategies:
            raise ConfigError(
                "--prompts compares speculation with plain decoding, and none is on. "
                "Add --spec-draft-model, or a --spec-type that `bee plugins` lists."
            )
        names, settings = engine.strategies, engine.settings
        results = {",".join(names): _answer(engine, prompts)}
    settings = settings.replace(hf_repo=None, spec_draft_hf=None)  # Their files are named by now.
    for name in reversed(names) if len(names) > 1 else ():
        if alone := _alone(name, settings, registry):
            with alone:
                results[name] = _answer(alone, prompts)
    with _load_with((), settings.replace(spec_draft_model=None), registry) as engine:
        results[PLAIN] = _answer(engine, prompts)
    categories = list(dict.fromkeys(prompt.category for prompt in prompts))
    return [
        _row(strategy, category, prompts, results[strategy], results[PLAIN])
        for strategy in reversed(results)
        for category in (categories if len(categories) == 1 else [*categories, None])
    ]


def _alone(name: str, settings: Settings, registry: Registry) -> Engine | None:
    """None for a strategy that only builds on another, as a tree does on a drafter."""
    for drafter in {settings["spec_draft_model"], None}:  # Only the right one is accepted.
        with contextlib.suppress(ConfigError):
            return _load_with((name,), settings.replace(spec_draft_model=drafter), registry)
    return None


def _load_with(names: tuple[str, ...], settings: Settings, registry: Registry) -> Engine:
    """The other strategies leave the registry, so that no flag can imply them."""
    kinds = {name: registry.strategies[name] for name in names}
    return Engine(settings.replace(spec_type=names), attrs.evolve(registry, strategies=kinds))


def _answer(engine: Engine, prompts: Sequence[ListedPrompt]) -> list[Result]:
    chats = [[{"role": "user", "content": prompt.text}] for prompt in prompts]
    engine.generate(chats[0], max_tokens=8)  # The first pass pays for page faults and kernels.
    results = []
    with progress.bar(", ".join(engine.strategies) or "plain decoding", len(chats)) as advance:
        for chat in chats:
            results.append(engine.generate(chat))
            advance(1)
    return results


def _row(
    strategy: str,
    category: str | None,
    prompts: Sequence[ListedPrompt],
    results: Sequence[Result],
    plain: Sequence[Result],
) -> dict[str, Any]:
    chosen = [n for n, prompt in enumerate(prompts) if category in (None, prompt.category)]

    def total(name: str, replies: Sequence[Result] = results) -> float:
        return sum(replies[n].timings.get(name, 0) for n in chosen)

    def rate(replies: Sequence[Result], *times: str) -> float:
        """A reply's first token comes out of the prompt's pass."""
        tokens = total("predicted_n", replies) - len(chosen) * ("prompt_ms" not in times)
        return _ratio(1000 * tokens, sum(total(name, replies) for name in times))

    decoding, whole = ("predicted_ms",), ("predicted_ms", "prompt_ms")
    return {
        "strategy": strategy,
        "category": category or EVERYTHING,
        "prompts": len(chosen),
        "tokens_per_second": rate(results, *decoding),
        "speed_up": _ratio(rate(results, *decoding), rate(plain, *decoding)),
        "end_to_end_speed_up": _ratio(rate(results, *whole), rate(plain, *whole)),
        "tokens_per_step": _ratio(total("predicted_n") - len(chosen), total("verify_steps")),
        "acceptance": _ratio(total("draft_n_accepted"), total("draft_n")),
        "same_text": sum(results[n].tokens == plain[n].tokens for n in chosen),
    }


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    cells = {
        "tokens/s": "{tokens_per_second:.1f}",
        "decoding": "{speed_up:.2f}x",
        "end to end": "{end_to_end_speed_up:.2f}x",
        "tokens/step": "{tokens_per_step:.2f}",
        "accepted": "{acceptance:.0%}",
        "same text": "{same_text}/{prompts}",
    }
    lines = [
        [row["strategy"], row["category"], *(cell.format(**row) for cell in cells.values())]
        for row in rows
    ]
    terminal.print_table(["strategy", "category", *cells], lines, numbers=len(cells))
