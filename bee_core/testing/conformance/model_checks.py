"""Whole tiny models: against the reference, and against themselves bit for bit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...contracts.arrays import Floats, Ints
from ...contracts.backend import EXACT_PREFILL, SHARED_PREFILL, TREES
from ...contracts.ops import Experts, Graph
from ..driver import Checkpoint, Driver, Feed
from ..tiny_models import ARCHITECTURES, tiny_model
from .subject import Subject, chain, random_tree
from .tolerances import MODEL, expect, expect_identical, row_errors

# Float weights and the plain cache; integer kernels and a lossy cache; every stateful op.
MODELS: Mapping[str, Mapping[str, Any]] = {
    "llama": {"heads": 6},
    "qwen3": {"weight_type": "Q4_K", "head_dim": 128},
    "qwen35moe": {
        "weight_type": "Q8_0",
        "head_dim": 256,
        "kv_heads": 1,
        "delta_key_heads": 1,
        "delta_value_heads": 2,
    },
}
PROMPT = 260
BOUNDARY = 384 - PROMPT  # Tokens after the prompt at which rows begin to read one more page.


def _tokens(count: int, seed: int = 0) -> Ints:
    return np.random.default_rng(seed).integers(0, 256, count, np.int32)


def architecture(subject: Subject, model: str | Graph) -> None:
    def script(driver: Driver, rng: np.random.Generator) -> Mapping[str, Floats]:
        return {"logits": np.vstack([driver.prefill(_tokens(125)), driver.decode(_tokens(8, 1))])}

    graph = tiny_model(model).graph if isinstance(model, str) else model
    got, wanted = subject.both(graph, script, tail=0)
    errors = row_errors(got["logits"], wanted["logits"], "logits")
    # A near tie may send a row to another expert, and with it sway the rows that attend to it.
    error = np.quantile(errors, 0.8 if any(isinstance(op, Experts) for op in graph.ops) else 1.0)
    expect(error <= MODEL, f"logits are off by {error:.3g}, which is more than {MODEL}")


class _Story(NamedTuple):
    """A prompt in slot 0, and what follows it when decoded one token at a time."""

    driver: Driver
    prompt: Checkpoint
    tokens: Ints
    logits: Floats

    def go_to(self, position: int, slot: int = 0) -> None:
        self.driver.restore(self.prompt, slot)
        if position:
            self.driver.run(Feed(self.tokens[:position], slot), wanted=[])

    def expect_next(self, position: int, what: str, slot: int = 0) -> None:
        rows = slice(position, position + 3)
        expect_identical(self.driver.decode(self.tokens[rows], slot), self.logits[rows], what)


@contextlib.contextmanager
def _story(
    subject: Subject, model: str | Graph, length: int = 140, **options: Any
) -> Iterator[_Story]:
    codec = "f16" if model == "llama" else subject.lossy_codec()
    graph = tiny_model(model, **MODELS[model]).graph if isinstance(model, str) else model
    with subject.drive(
        graph, keys=codec, values=codec, slots=3, draft_rows=160, spread=True, **options
    ) as driver:
        driver.prefill(_tokens(PROMPT))
        prompt, tokens = driver.save(), _tokens(length, 1)
        yield _Story(driver, prompt, tokens, driver.decode(tokens))


def chains(subject: Subject, model: str | Graph) -> None:
    with _story(subject, model, 160) as story:
        story.go_to(0)
        for count in (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 65, 160):
            got = story.driver.draft(story.tokens[:count])
            expect_identical(got, story.logits[:count], f"a chain of {count}")
        feed = Feed(story.tokens[:40], parents=chain(40))
        got = story.driver.run(feed, wanted=[2, 39]).result
        expect_identical(got, story.logits[[2, 39]], "two wanted rows of 40")
        story.driver.commit({0: range(21)})
        story.expect_next(21, "after committing half a chain")


def trees(subject: Subject, model: str | Graph) -> None:
    """The true path lies among decoys, which are then rejected and must leave no trace."""
    subject.need(TREES)
    rng = np.random.default_rng(0)
    with _story(subject, model) as story:
        for position, count, depth in ((0, 3, 1), (5, 16, 6), (BOUNDARY - 4, 160, 9)):
            story.go_to(position)
            parents, path = random_tree(rng, count, depth)
            tokens, rows = _tokens(count, 2), slice(position, position + len(path))
            tokens[path] = story.tokens[rows]
            got = story.driver.draft(tokens, parents)
            expect_identical(got[path], story.logits[rows], f"a path in a tree of {count}")
            story.driver.commit({0: path[:-1]})
            story.driver.draft(_tokens(12, 3))
            story.expect_next(position + depth, f"after committing from a tree of {count}")


def sequences(subject: Subject, model: str | Graph) -> None:
    """Two slots share the prompt's pages at different lengths, beside a stranger."""
    with _story(subject, model) as story:
        driver, positions = story.driver, {0: BOUNDARY - 9, 2: 0}
        for slot, position in positions.items():
            story.go_to(position, slot)
        for step, (count, strangers) in enumerate(((1, 1), (4, 27), (9, 130), (1, 2))):
            rows = {slot: slice(at, at + count) for slot, at in positions.items()}
            feeds = [
                Feed(story.tokens[rows[2]], 2, chain(count)),
                Feed(_tokens(strangers, step), 1),
                Feed(story.tokens[rows[0]], 0, chain(count) if step % 2 else None),
            ]
            got = driver.run(*feeds).result
            expect_identical(got[:count], story.logits[rows[2]], f"first of {len(got)} rows")
            expect_identical(got[-count:], story.logits[rows[0]], f"last of {len(got)} rows")
            driver.commit({feed.slot: range(count) for feed in feeds if feed.parents is not None})
            positions = {slot: at + count for slot, at in positions.items()}


def isolation(subject: Subject, model: str | Graph) -> None:
    """Rows of NaN and infinity harm neither their neighbours nor the slot's next sequence."""
    with _story(subject, model, 6) as story:
        driver = story.driver
        wild = np.zeros((3, driver.program.graphs["main"].ops[0].writes()[0].width), np.float32)
        wild[0], wild[1, ::2], wild[2, 1] = np.nan, np.inf, -1e38
        story.go_to(0)
        feeds = (Feed([-1, 5, -1, -1], slot=1), Feed(story.tokens[:3]))
        got = driver.run(*feeds, embeddings=wild).result
        expect_identical(got[4:], story.logits[:3], "beside non-finite rows")
        driver.reset(1)
        driver.prefill(_tokens(PROMPT), slot=1)
        story.expect_next(0, "the same prompt in a slot that held non-finite rows", slot=1)


def checkpoints(subject: Subject, model: str | Graph) -> None:
    with _story(subject, model) as story:
        driver = story.driver
        planned = subject.backend.size([driver.program], subject.settings)[0].snapshot
        for position in (BOUNDARY - 1, BOUNDARY, BOUNDARY + 1):
            story.go_to(position)
            checkpoint = driver.save()
            taken = checkpoint.snapshot.nbytes
            expect(taken <= planned, f"a snapshot takes {taken} bytes, but {planned} were planned")
            driver.decode(_tokens(20, 4), chunk=20)  # The snapshot must be a copy.
            for slot in (1, 0):
                driver.restore(checkpoint, slot)
                story.expect_next(position, f"restored at {PROMPT + position} into {slot}", slot)


def prefill(subject: Subject, model: str | Graph) -> None:
    """Any chunking of a prompt gives the bits that decoding it does."""
    subject.need(EXACT_PREFILL)
    with _story(subject, model) as story:
        whole = np.concatenate([_tokens(PROMPT), story.tokens])
        for chunk in (512, 67):
            story.driver.reset()
            got = story.driver.prefill(whole, chunk=chunk)[PROMPT:]
            expect_identical(got, story.logits, f"prefill in chunks of {chunk}")


def prompts(subject: Subject, model: str | Graph) -> None:
    """Prompts in a decode batch: neither their cuts nor their neighbours change any row."""
    subject.need(SHARED_PREFILL)
    with _story(subject, model, 6) as story:
        driver, long, short = story.driver, _tokens(400, 5), _tokens(40, 6)
        alone = [
            driver.run(Feed(t, slot, prompt=True)).result for slot, t in ((1, long), (2, short))
        ]
        story.go_to(0)
        driver.reset(1)
        driver.reset(2)
        for step, (first, second) in enumerate(((np.s_[:9], np.s_[:33]), (np.s_[9:], np.s_[33:]))):
            feeds = Feed(long[first], 1, prompt=True), Feed(short[second], 2, prompt=True)
            got = driver.run(Feed(story.tokens[step : step + 1]), *feeds).result
            wanted = np.vstack([story.logits[step], alone[0][first], alone[1][second]])
            expect_identical(got, wanted, f"pass {step} of a reply and two prompts")


INVARIANCES = (chains, trees, sequences, isolation, checkpoints, prefill, prompts)


def checks(subject: Subject) -> Iterator[tuple[str, Callable[[Subject], None]]]:
    for name in ARCHITECTURES:
        yield f"models/{name}", partial(architecture, model=name)
    for check in INVARIANCES:
        for name in MODELS:
            yield f"invariance/{check.__name__}-{name}", partial(check, model=name)
