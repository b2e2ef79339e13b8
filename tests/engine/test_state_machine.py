"""Start, draft, commit, cancel, reuse and evict in any order: replies are those of a fresh run."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from bee_core import Engine

OPTIONS = {"backend": "cpu", "threads": 1, "ctx_size": 640, "cache_type_k": "q4_0"}
EVENTS = {"accept", "reject", "cancel", "reuse", "share", "evict", "pre-empt"}


class Requests(RuleBasedStateMachine):
    """Three slots share three pages and few checkpoints, so each is soon fought over."""

    def __init__(self, open_engine, fresh, prompt, events):
        super().__init__()
        self.fresh, self.prompt, self.events = fresh, prompt, events
        self.texts, self.expected = [prompt(450)], {}
        self.engine = open_engine(self.texts)
        self.target = self.engine._loaded.scheduler.target
        self.checkpoints = self.engine._loaded.scheduler.cache.checkpoints

    @rule(data=st.data(), added=st.integers(1, 150), tokens=st.integers(1, 80))
    def start(self, data, added, tokens):
        text = data.draw(st.sampled_from(self.texts))
        kept = data.draw(st.just(len(text)) | st.integers(0, len(text)))
        self.submit((text[:kept] + self.prompt(added, len(self.texts)))[:600], tokens)

    @precondition(lambda self: self.expected)
    @rule(data=st.data(), added=st.integers(1, 40))
    def answer_the_latest(self, data, added):
        """As a chat does: wait for a reply, and go on from it or from its prompt."""
        *_, latest = self.expected
        while not latest.done:
            self.step()
        known = data.draw(st.sampled_from([latest.tokens, latest.prompt.tokens])).tolist()
        self.submit((known + self.prompt(added, len(self.texts)))[:600], 20)

    @rule(length=st.integers(300, 315))
    def start_two_that_outgrow_the_pool(self, length):
        for _ in range(2):
            self.submit(self.prompt(length, len(self.texts)), 120)

    def submit(self, ids, tokens):
        request = {"max_tokens": tokens, "seed": len(self.texts)}
        reply = self.fresh.generate(ids, **request).tokens
        self.texts.append(ids + reply)
        self.expected[self.engine.submit(ids, **request)] = reply

    @rule(steps=st.integers(1, 30))
    def run(self, steps):
        for _ in range(steps):
            self.step()

    def step(self):
        before = set(self.checkpoints)
        busy = self.engine.step()
        self.events["evict"] += len(before.difference(self.checkpoints))
        begun = (each for each in self.unfinished() if each.counters.predicted)
        self.events["pre-empt"] += any(each.slot is None for each in begun)
        return busy

    def unfinished(self):
        return [each for each in self.expected if not each.done]

    @precondition(unfinished)
    @rule(data=st.data(), steps=st.integers(0, 3))
    def cancel(self, data, steps):
        generation = data.draw(st.sampled_from(self.unfinished()))
        self.run(steps)
        generation.cancel()
        self.events["cancel"] += generation.slot is not None and not generation.done

    @invariant()
    def every_page_is_held_or_free(self):
        tables = [slot.pages.ids.tolist() for slot in self.target.slots]
        tables += [each.pages for each in self.checkpoints]
        holders = Counter(page for table in tables for page in table)
        assert len(holders) + self.target.pool.free == self.target.pool.capacity
        self.events["share"] += max(holders.values(), default=0) > 1

    def teardown(self):
        with self.engine as engine:
            while self.step():
                self.every_page_is_held_or_free()
            for generation, reply in self.expected.items():
                assert generation.error is None
                tokens, counters = generation.result.tokens, generation.counters
                assert tokens == (reply[: len(tokens)] if generation.cancelled else reply)
                rejected = counters.drafted - counters.accepted
                self.events.update(accept=counters.accepted, reject=rejected, reuse=counters.cached)
            # A full context takes every page, so it shows that each can still be had.
            full = self.prompt(640, 99)
            np.testing.assert_array_equal(
                *(e.logits(full, first=639) for e in (engine, self.fresh))
            )


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_any_order_of_events(tiny, load, oracle, prompt, architecture):
    path, events = tiny(architecture, layers=2, width=64, heads=2, delta_dim=32), Counter()
    fresh = load(path, cache_prompt=False, **OPTIONS)

    def open_engine(texts):
        options = {"parallel": 3, "ctx_checkpoints": 2, "spec_dm_adaptive": False}
        return Engine.load(path, plugins=[oracle(texts)], **options, **OPTIONS)

    run_state_machine_as_test(
        lambda: Requests(open_engine, fresh, prompt, events),
        settings=settings(max_examples=20, stateful_step_count=12),
    )
    assert set(+events) == EVENTS
