"""A plugin's architecture, on a file of its own; and a plugin's strategy, through the engine."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...contracts.arrays import Floats
from ...contracts.model import Model
from ...engine.engine import Engine
from ..driver import Tokens, drive
from ..reference import REFERENCE
from ..tiny_models import write_tiny_model
from . import model_checks
from .subject import Subject
from .tolerances import MODEL, expect, expect_close

Recording = tuple[Tokens, Floats]  # Tokens, and their logits from another implementation.


def described(model: Model) -> None:
    """What core and the strategies rely on."""
    written = [value for op in model.graph.ops for value in op.writes()]
    outputs, result = model.layer_outputs, model.graph.result
    in_order = [value for value in written if value in outputs] == list(outputs)
    expect(in_order, "layer_outputs must be values of the graph, in the order of its layers")
    expect(all(value.width == model.width for value in outputs), "a layer's output is misshapen")
    expect(result and result.width == model.vocabulary_size, "the result is not the head's logits")
    with drive(REFERENCE, model.graph) as driver:  # It checks every op's shapes and order.
        expect(np.isfinite(driver.prefill([0, 1, 2])).all(), "the logits are not finite")


def recorded(model: Model, recording: Recording) -> None:
    with drive(REFERENCE, model.graph) as driver:
        expect_close(driver.prefill(recording[0]), recording[1], MODEL, "logits")


def on_a_backend(model: Model) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    for check in (model_checks.architecture, *model_checks.INVARIANCES):
        yield check.__name__, partial(check, model=model.graph)


# A strategy that copies finds something to draft in it, and one that predicts has a history.
PROMPT = [*b"the quick brown fox jumps over the lazy dog; " * 8, *b"the quick brown"]
SAMPLINGS: Sequence[Mapping[str, Any]] = ({"temperature": 0}, {"temperature": 0.7, "seed": 5})


@contextlib.contextmanager
def _engines(name: str, model: Path | None, options: Mapping[str, Any]) -> Iterator[list[Engine]]:
    """One that drafts at every step, and one that never does."""
    with contextlib.ExitStack() as stack:
        path = model or write_tiny_model(
            Path(stack.enter_context(tempfile.TemporaryDirectory()), "m")
        )
        common = {"ctx_size": 2048, "parallel": 3, "max_tokens": 48, "ignore_eos": True, **options}
        drafting = Engine.load(path, spec_type=name, spec_dm_adaptive=False, **common)
        stack.enter_context(drafting)
        plain = {key: value for key, value in common.items() if not key.startswith("spec_")}
        yield [drafting, stack.enter_context(Engine.load(path, **plain))]


def same_text(drafting: Engine, plain: Engine) -> None:
    drafted = 0.0
    for sampling in SAMPLINGS:
        result = drafting.generate(PROMPT, **sampling)
        expect(result.tokens == plain.generate(PROMPT, **sampling).tokens, "the text changed")
        drafted += result.timings.get("draft_n", 0)
    expect(drafted, "it never drafted")


def restored(drafting: Engine, plain: Engine) -> None:
    """A checkpoint must give the strategy back all that it knew, whatever ran since."""
    first = drafting.generate(PROMPT, temperature=0)
    drafting.generate(PROMPT[::-1], temperature=0)
    again = drafting.generate(PROMPT, temperature=0)
    expect(again.timings["cache_n"], "the prompt was not restored from a checkpoint")
    for count in ("draft_n", "draft_n_accepted"):
        same = again.timings.get(count) == first.timings.get(count)
        expect(same, f"{count} changed after a restore")


def together(drafting: Engine, plain: Engine) -> None:
    prompts = [PROMPT, PROMPT[7:90], PROMPT[:1]]
    generations = [drafting.submit(prompt, temperature=0) for prompt in prompts]
    while not all(generation.done for generation in generations):
        drafting.step()
    for prompt, generation in zip(prompts, generations, strict=True):
        if generation.error:
            raise generation.error
        wanted = plain.generate(prompt, temperature=0).tokens
        expect(
            generation.result and generation.result.tokens == wanted, "a neighbour changed a text"
        )


def strategy(
    name: str, model: Path | None, options: Mapping[str, Any]
) -> Iterator[tuple[str, Callable[[], None]]]:
    def run(check: Callable[[Engine, Engine], None]) -> None:
        with _engines(name, model, options) as engines:
            check(*engines)

    for check in (same_text, restored, together):
        yield check.__name__.replace("_", "-"), partial(run, check)
