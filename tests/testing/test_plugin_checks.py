"""The checks for a plugin's architecture or strategy pass good ones and fail planted faults."""

from types import SimpleNamespace

import attrs
import numpy as np
import pytest

from bee_core import ConfigError, Engine, hookimpl
from bee_core.contracts.model import Architecture
from bee_core.contracts.strategy import Budget, Proposal, Strategy, StrategyPlan, StrategyType
from bee_core.models import llama
from bee_core.testing.conformance import architecture_checks, select, strategy_checks
from bee_core.testing.tiny_models import write_tiny_model


def failures(checks):
    return [each.name.rpartition("/")[2] for each in checks if each.outcome().status != "passed"]


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        (lambda model: model, []),
        (lambda model: attrs.evolve(model, layer_outputs=model.layer_outputs[::-1]), ["described"]),
    ],
)
def test_an_architectures_description_is_checked(tmp_path, change, failing):
    mine = Architecture("mine", lambda file, settings: change(llama.describe(file, settings)))
    plugin = SimpleNamespace(bee_architectures=hookimpl(lambda: [mine]))
    file = write_tiny_model(tmp_path / "mine.gguf", "mine", like="llama")
    checks = architecture_checks(file, plugins=[plugin], threads=1)
    assert failures(select(checks, "described", "trees")) == failing


@pytest.mark.parametrize(("seed", "failing"), [(0, []), (1, ["recorded"])])
def test_a_recording_of_another_model_fails(tmp_path, tiny, seed, failing):
    tokens = np.arange(20)
    with Engine.load(write_tiny_model(tmp_path / "other.gguf", seed=seed), threads=1) as engine:
        recording = tokens, engine.logits(tokens.tolist())
    file = write_tiny_model(tmp_path / "mine.gguf")
    assert failures(architecture_checks(file, recording=recording, backends=())) == failing


class Repeats(Strategy):
    def propose(self, requests):
        return [Proposal([int(each.tokens[-1])]) for each in requests]


class Forgets(Repeats):
    """Drafts only for a slot that it has seen from the start."""

    def __init__(self):
        self.known = set()

    def observe(self, committed, taps, prefill):
        self.known |= {each.slot for each in committed if not each.start}

    def restore(self, slot, tokens, snapshot):
        self.known.discard(slot)

    def propose(self, requests):
        drafts = zip(requests, super().propose(requests), strict=True)
        return [draft if each.slot in self.known else None for each, draft in drafts]


class Silent(Strategy):
    def propose(self, requests):
        return [None] * len(requests)


def offering(make):
    kind = StrategyType("mine", "", lambda context: StrategyPlan(lambda runner: make(), Budget(2)))
    return SimpleNamespace(bee_strategies=hookimpl(lambda: [kind]))


@pytest.mark.parametrize(
    ("kind", "failing"), [(Repeats, []), (Forgets, ["restored"]), (Silent, ["same-text"])]
)
def test_a_strategy_is_checked(kind, failing):
    assert failures(strategy_checks("mine", plugins=[offering(kind)], threads=1)) == failing


def test_a_strategy_that_lacks_a_method_is_named_at_load(tiny):
    plugin = offering(lambda: SimpleNamespace(propose=print, observe=print))
    with pytest.raises(ConfigError, match="mine lacks save and restore"):
        Engine.load(tiny("llama"), plugins=[plugin], spec_type="mine", threads=1)
