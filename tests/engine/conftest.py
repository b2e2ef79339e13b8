"""Plugins written in place, to drive the engine from outside as a third party would."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from bee_core import hookimpl
from bee_core.contracts.strategy import Budget, Proposal, StrategyPlan, StrategyType


class Guesser:
    """A strategy that asks a function, and checks that it is told of every committed token."""

    def __init__(self, guess):
        self.guess = guess
        self.seen = {}
        self.taps = {}

    def observe(self, committed, taps, prefill):
        rows = None if taps is None else list(taps.numpy().copy())
        for each in committed:
            if each.start == 0:
                self.seen[each.slot], self.taps[each.slot] = [], []
            assert each.start == len(self.seen[each.slot])
            self.seen[each.slot] += each.tokens.tolist()
            if rows is not None:
                self.taps[each.slot] += [rows.pop(0) for _ in each.tokens]

    def propose(self, requests):
        for request in requests:
            assert self.seen[request.slot] == request.tokens[:-1].tolist()
        return [self.guess(request) for request in requests]

    def save(self, slot):
        return None

    def restore(self, slot, tokens, snapshot):
        self.seen[slot], self.taps[slot] = tokens.tolist(), []


@pytest.fixture
def strategy():
    """strategy(guess) is a plugin whose strategy is always on."""

    def make(guess, name="guess", budget=(8, 12), **needs):
        guesser = Guesser(guess)
        plan = StrategyPlan(lambda runner: guesser, Budget(*budget), **needs)
        kind = StrategyType(name, "for tests", lambda context: plan, implied=lambda context: True)
        return SimpleNamespace(bee_strategies=hookimpl(lambda: [kind]), guesser=guesser)

    return make


@pytest.fixture
def oracle(strategy):
    """oracle(texts) drafts random trees, in which part of the true continuation lies somewhere."""

    def make(texts, **needs):
        chance = random.Random(0)

        def guess(request):
            known = request.tokens.tolist()
            truth = next((t[len(known) :] for t in texts if t[: len(known)] == known), [])
            tokens, parents, tip = [], [], -1
            for token in truth[: chance.randint(0, request.budget.depth)]:
                for _ in range(chance.randint(0, 2)):
                    parents.append(chance.randint(-1, len(tokens) - 1))
                    tokens.append(chance.randrange(256))
                parents.append(tip)
                tokens.append(token)
                tip = len(tokens) - 1
            return Proposal(tokens, parents)

        return strategy(guess, **needs)

    return make


@pytest.fixture
def prompt():
    """prompt(length, seed) is a list of random byte tokens."""
    return lambda length, seed=0: np.random.default_rng(seed).integers(0, 256, length).tolist()


@pytest.fixture
def together():
    """together(engine, prompts, **options) submits them all at once, and returns the results."""

    def run(engine, prompts, **options):
        generations = [engine.submit(prompt, **options) for prompt in prompts]
        while engine.step():
            pass
        for generation in generations:
            if generation.error:
                raise generation.error
        return [generation.result for generation in generations]

    return run
