"""Prometheus metrics, under llama-server's names."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import attrs
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bee_core import Engine, Generation


@attrs.define
class _Totals:
    """Sums of the counters of the same names, over finished requests."""

    evaluated: int = 0
    cached: int = 0
    prompt_seconds: float = 0.0
    predicted: int = 0
    predicted_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    steps: int = 0


class Metrics(Collector):
    """Written by the engine's thread alone, or for an embedder by the workers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._totals = _Totals()
        self._steps = self._busy_slots = self._longest = 0
        self._embedding = threading.Lock()

    def note_step(self) -> None:
        self._steps += 1

    def note_busy_slot(self) -> None:
        self._busy_slots += 1

    def record(self, generation: Generation) -> None:
        counters = generation.counters
        for name, total in attrs.asdict(self._totals).items():
            setattr(self._totals, name, total + getattr(counters, name))
        self._longest = max(self._longest, counters.prompt_tokens + counters.predicted)

    def record_embedding(self, texts: list[list[int]], seconds: float) -> None:
        with self._embedding:
            self._steps += 1
            self._totals.evaluated += sum(map(len, texts))
            self._totals.prompt_seconds += seconds
            self._longest = max(self._longest, *map(len, texts))

    def page(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        totals, usage = self._totals, self._engine.usage()
        # fmt: off
        counters = (
            ("llamacpp:prompt_tokens", totals.evaluated, "Prompt tokens evaluated"),
            ("llamacpp:prompt_seconds", totals.prompt_seconds, "Time spent on prompts"),
            ("llamacpp:tokens_predicted", totals.predicted, "Tokens generated"),
            ("llamacpp:tokens_predicted_seconds", totals.predicted_seconds, "Time generating"),
            ("llamacpp:n_decode", self._steps, "Steps of the engine"),
            ("llamacpp:prompt_tokens_cached", totals.cached, "Prompt tokens taken from the cache"),
            ("llamacpp:spec_decode_num_draft_tokens", totals.drafted, "Tokens drafted"),
            ("llamacpp:spec_decode_num_accepted_tokens", totals.accepted, "Drafted tokens kept"),
            ("llamacpp:spec_decode_num_drafts", totals.steps if self._engine.strategies else 0,
             "Steps in which drafts could be verified"),
            ("bee:prompt_tokens_reused", totals.cached, "Prompt tokens taken from the cache"),
            ("bee:draft_tokens", totals.drafted, "Tokens drafted"),
            ("bee:draft_tokens_accepted", totals.accepted, "Drafted tokens that were kept"),
        )
        gauges = (
            ("llamacpp:n_tokens_max", self._longest, "Tokens in the longest sequence"),
            ("llamacpp:n_busy_slots_per_decode", _ratio(self._busy_slots, self._steps),
             "Mean sequences in a step"),
            ("llamacpp:prompt_tokens_seconds", _ratio(totals.evaluated, totals.prompt_seconds),
             "Mean prompt tokens a second"),
            ("llamacpp:predicted_tokens_seconds",
             _ratio(totals.predicted, totals.predicted_seconds), "Mean generated tokens a second"),
            ("llamacpp:requests_processing", usage.running, "Requests that hold a slot"),
            ("llamacpp:requests_deferred", usage.waiting, "Requests that wait for one"),
            ("bee:cache_bytes", usage.cache_bytes, "KV cache in use"),
            ("bee:cache_capacity_bytes", usage.cache_capacity_bytes, "KV cache when full"),
        )
        # fmt: on
        yield from (CounterMetricFamily(name, text, value) for name, value, text in counters)
        yield from (GaugeMetricFamily(name, text, value) for name, value, text in gauges)


def _ratio(amount: float, whole: float) -> float:
    return amount / whole if whole else 0.0
