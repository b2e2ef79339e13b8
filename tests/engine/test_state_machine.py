"""Start, draft, commit, cancel, reuse and evict in any order: replies are those of a fresh run."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from bee_core import Engine

OPTIONS = {"backend": "cpu", "threads": 1, "ctx_size": 640, "cache_type_k": "q4_0"}


def test_any_order_of_events(tiny, load, oracle, prompt):
    path = tiny("qwen35", layers=2, delta_dim=32)
    fresh = load(path, cache_prompt=False, **OPTIONS)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.texts, self.expected = [prompt(450)], {}
            self.engine = Engine.load(
                path, plugins=[oracle(self.texts)], parallel=3, ctx_checkpoints=2,
                spec_dm_adaptive=False, **OPTIONS,
            )  # fmt: skip

        @rule(data=st.data(), added=st.integers(1, 150), tokens=st.integers(1, 140))
        def start(self, data, added, tokens):
            text = data.draw(st.sampled_from(self.texts))
            kept = data.draw(st.just(len(text)) | st.integers(0, len(text)))
            ids = (text[:kept] + prompt(added, len(self.texts)))[:600]
            request = {"max_tokens": tokens, "seed": len(self.texts)}
            reply = fresh.generate(ids, **request).tokens
            self.texts.append(ids + reply)
            self.expected[self.engine.submit(ids, **request)] = reply

        @rule(steps=st.integers(1, 30))
        def run(self, steps):
            for _ in range(steps):
                self.engine.step()

        @precondition(lambda self: self.expected)
        @rule(data=st.data())
        def cancel(self, data):
            data.draw(st.sampled_from(list(self.expected))).cancel()

        def teardown(self):
            with self.engine as engine:
                while engine.step():
                    pass
                for generation, reply in self.expected.items():
                    assert generation.error is None
                    tokens = generation.result.tokens
                    assert tokens == (reply[: len(tokens)] if generation.cancelled else reply)
                # A full context takes every page, so it shows that none has leaked.
                full = prompt(640, 99)
                np.testing.assert_array_equal(engine.logits(full)[-1], whole)

    whole = fresh.logits(prompt(640, 99))[-1]
    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=20))
