"""The reference backend: right on recorded logits, and strict with its callers."""

import attrs
import numpy as np
import pytest

from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.testing.conformance import golden_checks, select
from bee_core.testing.driver import Feed, drive
from bee_core.testing.reference import REFERENCE
from bee_core.testing.reference_rules import ContractError
from bee_core.testing.tiny_models import tiny_model

GRAPH = tiny_model(layers=1).graph
TOKENS = np.random.default_rng(0).integers(0, 256, 300)


def test_golden_logits(shared):
    checks = select(golden_checks(REFERENCE, shared / "fixtures"), "qwen")
    assert len(checks) == 6
    for check in checks:
        check.run()


@pytest.mark.parametrize("tail", [0, 50, 128])
def test_a_lossy_cache_first_shows_where_the_window_rule_says(tail):
    results = []
    for codec in ("f16", "bf16"):
        with drive(REFERENCE, GRAPH, keys=codec, values=codec, tail=tail) as driver:
            results.append(driver.prefill(TOKENS))
    assert (results[0] != results[1]).any(axis=1).argmax() == PAGE_TOKENS + tail


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("segment", "batch", "fault"),
    [
        ({"start": 126}, {}, "holds 127 tokens, not 126"),
        ({"slot": 2}, {}, "slot 2"),
        ({"seal": range(0)}, {}, "not sealed"),
        ({"seal": range(2)}, {}, "before it is committed"),
        ({"pages": ints(999)}, {}, "out of the pool"),
        ({"parents": ints(-1, 0), "seal": range(0)}, {}, "not committed"),
        ({"parents": ints(-1, 1)}, {}, "not a tree"),
        ({"count": 17}, {}, "17 decode rows"),
        ({"start": 1023}, {}, "beyond a context"),
        ({}, {"tokens": ints(1, 272)}, "token is out of range"),
        ({}, {"tokens": ints(1, -1)}, "embeddings"),
        ({}, {"tokens": np.array([1, 2])}, "int32"),
        ({}, {"wanted": ints(1, 0)}, "ascend"),
    ],
)
def test_a_broken_batch_is_refused(segment, batch, fault):
    with drive(REFERENCE, GRAPH, tail=0, slots=2) as driver:
        driver.prefill(TOKENS[:127])
        sound = driver.batch(Feed([1, 2]))
        segments = [attrs.evolve(sound.segments[0], **segment)]
        with pytest.raises(ContractError, match=fault):
            driver.runner.forward(attrs.evolve(sound, segments=segments, **batch))
        assert len(driver.runner.forward(sound).result) == 2


def test_a_page_that_another_sequence_has_overwritten_is_noticed():
    with drive(REFERENCE, GRAPH, tail=0, slots=2) as driver:
        first = driver.batch(Feed(TOKENS[:130]), role="prefill")
        second = driver.batch(Feed(TOKENS[130:260], slot=1), role="prefill")
        second.segments[0].pages = first.segments[0].pages
        driver.runner.forward(first)
        driver.runner.forward(second)
        with pytest.raises(ContractError, match="holds other tokens"):
            driver.decode([1])


def test_only_a_path_of_the_last_draft_commits():
    with drive(REFERENCE, GRAPH) as driver:
        driver.draft([1, 2, 3], parents=[-1, 0, 0])
        with pytest.raises(ContractError, match="not a path"):
            driver.commit({0: [0, 1, 2]})
        driver.decode([1])
        with pytest.raises(ContractError, match="no draft"):
            driver.commit({0: [0]})


def test_an_output_expires_at_the_next_pass():
    with drive(REFERENCE, GRAPH) as driver:
        logits = driver.forward(Feed([1], parents=[-1])).result
        driver.commit({0: [0]})
        assert np.isfinite(logits.numpy()).all()
        driver.decode([2])
        assert np.isnan(logits.numpy()).all()
