"""The sampler against llama.cpp's rules, written out plainly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bee_core import ModelError, RequestError
from bee_core.engine import _sampling
from bee_core.engine.sampler import Sampler
from bee_core.host_rows import HostRows
from bee_core.plugins.registry import Registry

REGISTRY = Registry.discover(installed=False)
UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}


class Letters:
    end_tokens = frozenset({0})

    def __len__(self):
        return 128

    def piece(self, token, special=False):
        return bytes([token])


def sampler(**options):
    return Sampler(REGISTRY.settings(**options), Letters(), 128)


def edited(history, logits=0.0, **options):
    """Each token's logit after the bias and the penalties."""
    tokens = np.array(list(history.encode()), np.int32)
    row = np.full(128, logits, np.float32)
    found = sampler(**UNFILTERED, **options).candidates(row, tokens)
    return {chr(i): v for i, v in zip(found.ids, found.logits, strict=True) if v != logits}


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def prefix(order, probabilities, reached, min_keep):
    for count in range(max(min_keep, 1), len(order)):
        if reached(probabilities[:count].sum()):
            return order[:count]
    return order


@given(
    seed=st.integers(0, 1000),
    typical=st.sampled_from([1.0, 0.9, 0.3]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.6]),
    temperature=st.sampled_from([0.2, 1.0, 3.0]),
    min_keep=st.sampled_from([0, 5]),
)
def test_filters_run_in_order_with_temperature_last(
    seed, typical, top_p, min_p, temperature, min_keep
):
    logits = -np.sort(np.random.default_rng(seed).normal(0, 2, 40).astype(np.float32))
    exact, kept = logits.astype(np.float64), np.arange(40)
    if typical < 1:
        p = softmax(exact)
        order = np.argsort(np.abs(-np.log(p) + (p * np.log(p)).sum()))
        kept = np.sort(prefix(order, p[order], lambda mass: mass > typical, min_keep))
    if top_p < 1:
        kept = prefix(kept, softmax(exact[kept]), lambda mass: mass >= top_p, min_keep)
    likely = np.exp(exact[kept] - exact[kept[0]]) >= min_p
    kept = kept[: max(likely.sum(), min_keep)]
    expected = np.zeros(40)
    expected[kept] = softmax(exact[kept] / temperature)
    weights = _sampling.weigh(logits, typical, top_p, min_p, temperature, min_keep)
    np.testing.assert_allclose(weights, expected, rtol=1e-9)


def test_draws_follow_the_distribution_over_positions_and_over_seeds():
    logits = np.full(128, -np.inf, np.float32)
    logits[[5, 6, 7, 8]] = np.log([0.5, 0.3, 0.15, 0.05])
    one = sampler(seed=1, **UNFILTERED | {"top_k": 3})
    candidates = one.candidates(logits, np.zeros(1, np.int32))
    counts = np.bincount([one.draw(candidates, place) for place in range(8000)], minlength=9)
    np.testing.assert_allclose(counts[5:] / 8000, np.array([0.5, 0.3, 0.15, 0]) / 0.95, atol=0.015)
    over_seeds = np.histogram([_sampling.uniform(seed, 3) for seed in range(8000)], 4, (0, 1))[0]
    np.testing.assert_allclose(over_seeds / 8000, 0.25, atol=0.015)


def test_defaults_are_llama_cpps():
    settings = REGISTRY.settings()
    names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
    assert [settings[name] for name in names] == [0.8, 40, 0.95, 0.05, 1.0, 64]


def test_penalties():
    options = {"repeat_penalty": 2, "frequency_penalty": 0.25, "presence_penalty": 1}
    assert edited("caab", 4.0, repeat_last_n=3, **options) == {"a": 0.5, "b": 0.75}
    assert edited("a", -4.0, **options) == {"a": -9.25}
    assert edited("a", 4.0, repeat_last_n=0, **options) == {}


def test_dry_punishes_the_token_that_extends_a_repeat():
    dry = {"dry_multiplier": 1.5, "dry_base": 2}
    assert edited("abcdX.cdY.dZ.abcd", **dry) == {"X": -6, "Y": -1.5}
    assert edited("abcdX.cdY.dZ.abcd", dry_penalty_last_n=12, **dry) == {"Y": -1.5}
    assert edited("a:cdX.a:cd", **dry) == {"X": -1.5}
    assert edited("a:cdX.a:cd", dry_sequence_breakers="none", **dry) == {"X": -6}
    assert edited("abcdX.abcd", dry_sequence_breakers=["ab"], **dry) == {"X": -1.5}
    assert edited("abc\n.abc", **dry) == {}
    assert np.isfinite(edited("a" * 3000, **dry)["a"])


def test_logit_bias_in_each_spelling():
    biases = ["97+1.5", "98-2", (99, False), "100-inf"]
    expected = {"a": 1.5, "b": -2, "c": -np.inf, "d": -np.inf, "\0": -np.inf}
    assert edited("x", logit_bias=biases, ignore_eos=True) == expected
    with pytest.raises(RequestError, match="No token is allowed"):
        edited("x", logit_bias=dict.fromkeys(range(128), False))


def test_bans_need_only_a_longer_shortlist():
    row = np.random.default_rng(0).normal(size=128).astype(np.float32)
    ranked = np.argsort(-row).tolist()
    one = sampler(top_k=3, logit_bias={ranked[0]: False, ranked[2]: False})
    top = HostRows(row[None]).top(one.shortlist)
    assert one.shortlisted(top.ids[0], top.values[0]).ids.tolist() == [ranked[i] for i in (1, 3, 4)]
    assert sampler(top_k=3, logit_bias={ranked[0]: False, 5: 1.0}).shortlist == 0


def test_a_row_of_nan_is_an_error_not_a_token():
    one = sampler()
    with pytest.raises(ModelError, match="not finite"):
        one.draw(one.candidates(np.full(128, np.nan, np.float32), np.zeros(1, np.int32)), 0)


@given(seed=st.integers(0, 99), width=st.integers(1, 3000), k=st.sampled_from([1, 40, 2000]))
def test_top_is_a_stable_sort(seed, width, k):
    rows = np.random.default_rng(seed).integers(-20, 20, (3, width)).astype(np.float32)
    top = HostRows(rows).top(k, log_total=True)
    for row, ids, values, total in zip(rows, *top, strict=True):
        expected = sorted(range(width), key=lambda column: -row[column])[:k]
        assert (ids.tolist(), values.tolist()) == (expected, row[expected].tolist())
        assert total == pytest.approx(np.log(np.exp(row.astype(np.float64)).sum()), abs=1e-4)
