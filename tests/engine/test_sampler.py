"""The sampler against llama.cpp's rules, written out plainly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bee_core import ModelError, RequestError, _sampling
from bee_core.engine.sampler import Logits, Sampler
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


class Allowing:
    """A constraint that gives a mask."""

    active = True

    def __init__(self, allowed):
        self.words = np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little")

    def mask(self):
        return self.words.view(np.uint32)

    def allows(self, tokens):
        return len(tokens)

    def restrict(self, logits):
        raise AssertionError("the mask takes its place")

    def advance(self, token):
        pass


class CountedRows(HostRows):
    """Notes each row that is asked for whole."""

    def take(self, rows):
        FETCHED.extend(rows)
        return super().take(rows)


FETCHED = []


class Trial:
    """A sampler that is given one row of logits again and again."""

    def __init__(self, row, constraint=None, **options):
        row = np.asarray(row, np.float32)
        self.sampler = Sampler(REGISTRY.settings(**options), Letters(), len(row), constraint)
        self.left = _sampling.Candidates(len(row))
        self.logits = Logits(CountedRows(row[None]), [self.sampler], self.left)

    def choose(self, history=(1,)):
        return self.sampler.choose(self.logits, 0, np.array(history, np.int32), None)

    def probabilities(self, history=(1,)):
        """By token, as the last choice saw them."""
        self.choose(history)
        found = np.zeros(len(self.logits._rows.values[0]))
        found[self.left.tokens()] = self.left.probabilities()
        return found


def edited(history, logits=0.0, **options):
    """Each token's logit after the bias and the penalties."""
    trial = Trial(np.full(128, logits), **UNFILTERED, **options)
    trial.choose(list(history.encode()))
    row = np.full(128, -np.inf)
    row[trial.left.tokens()] = trial.left.values()
    return {chr(token): value for token, value in enumerate(row) if value != logits}


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def by_the_rules(row, history, options):
    """Each sampler in turn on a sorted list. Returns the probability of each token."""
    settings, width = REGISTRY.settings(**options), len(row)
    logits, ids, min_keep = row.astype(np.float64), np.arange(width), max(settings["min_keep"], 1)
    for token, bias in settings["logit_bias"]:
        logits[token] = np.float32(logits[token] + bias)
    for name in settings["samplers"]:
        order = np.lexsort((ids, -logits))[: np.isfinite(logits).sum()]
        logits, ids = logits[order], ids[order]
        p, kept = softmax(logits), slice(None)
        if name == "penalties":
            logits -= settings["presence_penalty"] * np.isin(ids, history)
        elif name == "top_n_sigma" and settings["top_nsigma"] > 0:
            kept = logits >= logits[0] - settings["top_nsigma"] * logits.std()
        elif name == "top_k" and settings["top_k"]:
            kept = slice(settings["top_k"])
        elif name == "typ_p" and settings["typical_p"] < 1:
            nearest = np.argsort(np.abs(-np.log(p) + (p * np.log(p)).sum()), kind="stable")
            kept = nearest[
                : max(min_keep, (p[nearest].cumsum() <= settings["typical_p"]).sum() + 1)
            ]
        elif name == "top_p" and settings["top_p"] < 1:
            kept = slice(max(min_keep, (p.cumsum() < settings["top_p"]).sum() + 1))
        elif name == "min_p":
            kept = slice(max(min_keep, (p >= p[0] * settings["min_p"]).sum()))
        elif name == "xtc" and settings["xtc_probability"]:
            dropped = max((p >= settings["xtc_threshold"]).sum() - 1, 0)
            kept = slice(dropped if len(p) - dropped >= min_keep else 0, None)
        elif name == "temperature":
            heat, spread = settings["temperature"], settings["dynatemp_range"]
            if spread and len(p) > 1:
                doubt, low = -(p * np.log(p)).sum() / np.log(len(p)), max(heat - spread, 0)
                heat = low + (heat + spread - low) * doubt ** settings["dynatemp_exp"]
            logits /= heat
        logits, ids = logits[kept], ids[kept]
    expected = np.zeros(width)
    expected[ids] = softmax(logits)
    return expected


CHAINS = st.fixed_dictionaries(
    {
        "top_k": st.sampled_from([0, 0, 1, 20, 40, 200, 700]),
        "typical_p": st.sampled_from([1, 1, 1, 0.9, 0.3]),
        "top_p": st.sampled_from([1, 0.95, 0.5, 0]),
        "min_p": st.sampled_from([0, 0.05, 0.6]),
        "temperature": st.sampled_from([0.2, 1, 3]),
        "min_keep": st.sampled_from([0, 5]),
    },
    optional={
        "presence_penalty": st.sampled_from([1.5, -1.5]),
        "logit_bias": st.sampled_from([{3: -np.inf, 7: -1}, {3: 8}]),
        "top_nsigma": st.sampled_from([-1, 1.5]),
        "xtc_probability": st.just(1),
        "xtc_threshold": st.just(0.02),
        "dynatemp_range": st.just(0.1),
        "dynatemp_exp": st.just(2),
        "samplers": st.permutations("eskypmxt").map("".join),
    },
)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 1000),
    width=st.sampled_from([40, 250, 3001]),
    spread=st.sampled_from([0.5, 4]),
    allowed=st.sampled_from([1, 1, 0.99, 0.2]),
    options=CHAINS,
)
def test_any_chain_gives_the_distribution_of_the_rules(seed, width, spread, allowed, options):
    chance = np.random.default_rng(seed)
    row = (chance.normal(0, spread, width) * 4096).round().astype(np.float32) / 4096
    history = chance.choice(np.argsort(-row)[:60], 30)
    mask = chance.random(width) < allowed
    mask[5] = True
    constraint = Allowing(mask) if allowed < 1 else None
    found = Trial(row, constraint, **options).probabilities(history)
    expected = by_the_rules(np.where(mask, row, -np.inf), history, options)
    # A long list is weighed in single precision, and a penalty rounds a heated logit to it.
    single = (expected > 0).sum() > 256 or {"samplers", "dynatemp_range"} & set(options)
    np.testing.assert_allclose(found, expected, rtol=2e-5 if single else 1e-9, atol=1e-30)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"top_k": 0},
        {"top_k": 0, "min_p": 0, "top_p": 0.9},
        {"top_k": 20, "presence_penalty": 1.5, "ignore_eos": True},
        {"dry_multiplier": 0.8},
        {"xtc_probability": 0.5, "dynatemp_range": 0.3},
        {"constraint": Allowing(np.arange(50_000) % 9 > 0)},
    ],
)
def test_usual_settings_need_no_whole_row(options):
    row = -2 * np.log(np.random.default_rng(0).permutation(50_000) + 1)  # Zipf's law.
    best = np.argsort(-row)[:4].tolist()
    FETCHED.clear()
    Trial(row, **options).choose([*best, *best[:3]])
    assert not FETCHED


@pytest.mark.parametrize("top_k", [300, 1500])
def test_ties_go_to_the_lower_token(top_k):
    row = np.random.default_rng(0).integers(0, 4, 2000)
    kept = Trial(row, **UNFILTERED | {"top_k": top_k}).probabilities().nonzero()[0]
    assert kept.tolist() == sorted(np.argsort(-row, kind="stable")[:top_k])


@pytest.mark.parametrize(("width", "top_k"), [(128, 3), (5000, 0)])
def test_draws_follow_the_distribution_over_positions_and_over_seeds(width, top_k):
    logits, tokens = np.full(width, -np.inf), [5, width - 1, 70, 8]
    logits[tokens] = np.log([0.5, 0.3, 0.15, 0.05])
    trial = Trial(logits, seed=1, **UNFILTERED | {"top_k": top_k})
    history = np.zeros(8000, np.int32)
    counts = np.bincount([trial.choose(history[:place]) for place in range(8000)], minlength=width)
    expected = np.array([0.5, 0.3, 0.15, 0 if top_k else 0.05])
    np.testing.assert_allclose(counts[tokens] / 8000, expected / expected.sum(), atol=0.015)
    assert counts[tokens].sum() == 8000
    over_seeds = np.histogram([_sampling.uniform(seed, 3) for seed in range(8000)], 4, (0, 1))[0]
    np.testing.assert_allclose(over_seeds / 8000, 0.25, atol=0.015)


@pytest.mark.parametrize(("top_p", "temperature"), [(0.7, 1), (0.95, 0.7), (0.3, 2)])
def test_a_wide_nucleus_is_drawn_from_without_finding_its_edge(top_p, temperature):
    row = np.random.default_rng(0).integers(0, 4, 4200).astype(np.float32)  # Ties at the edge.
    options = UNFILTERED | {"top_p": top_p, "temperature": temperature}
    trial, history = Trial(row, seed=1, **options), np.zeros(4000, np.int32)
    drawn = [trial.choose(history[:place]) for place in range(4000)]
    expected = by_the_rules(row, [], options)
    assert expected[drawn].all()
    for classes in (row.astype(int), np.arange(4200) // 1050):
        found = np.bincount(classes[drawn], minlength=4) / 4000
        np.testing.assert_allclose(found, np.bincount(classes, expected), atol=0.025)


def test_xtc_acts_as_often_as_it_is_told():
    trial = Trial(np.log([0.6, 0.3, 0.1]), temperature=0, xtc_probability=0.25, xtc_threshold=0.2)
    assert np.mean([trial.choose([0] * place) for place in range(2000)]) == pytest.approx(0.25, 0.2)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("target", [3, 6])
def test_mirostat_holds_the_surprise_at_its_target(version, target):
    row = -1.1 * np.log(np.random.default_rng(0).permutation(2000) + 1)
    trial, bits = Trial(row, seed=1, temperature=1, mirostat=version, mirostat_ent=target), []
    for place in range(1000):
        token, kept = trial.choose([0] * place), trial.left.tokens()
        assert row[kept].min() == np.sort(row)[-len(kept)]
        bits.append(-np.log2(np.exp(row[token]) / np.exp(row[kept]).sum()))
    assert np.mean(bits[100:]) == pytest.approx(target, abs=0.1)


def test_defaults_are_llama_cpps():
    settings = REGISTRY.settings()
    names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
    assert [settings[name] for name in names] == [0.8, 40, 0.95, 0.05, 1.0, 64]


@pytest.mark.parametrize("given", ["top-k;Temp;nucleus", "ktp", ["topk", "tfs_z", "temp", "top_p"]])
def test_samplers_in_each_spelling(given):
    assert REGISTRY.settings(samplers=given)["samplers"] == ("top_k", "temperature", "top_p")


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


@given(st.lists(st.integers(0, 2), max_size=30))
def test_repeats_are_those_of_a_plain_search(text):
    expected = []
    for follower in range(1, len(text)):
        matching = (n for n in range(follower + 1) if text[follower - n : follower] == text[-n:])
        if (length := max(matching, default=0)) >= 2:
            expected.append((text[follower], length))
    found = zip(*_sampling.repeat_lengths(np.array(text, np.int32), 2), strict=True)
    assert sorted(found) == sorted(expected)


def test_logit_bias_in_each_spelling():
    biases = ["97+1.5", "98-2", (99, False), "100-inf"]
    expected = {"a": 1.5, "b": -2, "c": -np.inf, "d": -np.inf, "\0": -np.inf}
    assert edited("x", logit_bias=biases, ignore_eos=True) == expected
    with pytest.raises(RequestError, match="No token is allowed"):
        edited("x", logit_bias=dict.fromkeys(range(128), False))
    with pytest.raises(RequestError, match="No token is allowed"):
        edited("x", constraint=Allowing(np.zeros(128, bool)))


@given(options=CHAINS, width=st.sampled_from([128, 1000]))
def test_nan_is_never_a_token(options, width):
    row = np.full(width, np.nan)
    with pytest.raises(ModelError, match="not finite"):
        Trial(row, **options).choose()
    row[[20, 90]] = 1, 2
    assert Trial(row, **options).choose() in (20, 90)


@given(seed=st.integers(0, 99), width=st.integers(1, 3000), k=st.sampled_from([1, 40, 2000]))
def test_top_is_a_stable_sort(seed, width, k):
    rows = np.random.default_rng(seed).integers(-20, 20, (3, width)).astype(np.float32)
    top = HostRows(rows).top(k, log_total=True)
    for row, ids, values, total in zip(rows, *top, strict=True):
        expected = sorted(range(width), key=lambda column: -row[column])[:k]
        assert (ids.tolist(), values.tolist()) == (expected, row[expected].tolist())
        assert total == pytest.approx(np.log(np.exp(row.astype(np.float64)).sum()), abs=1e-4)
