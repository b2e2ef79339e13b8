"""Microseconds that the host spends choosing one token, for each kind of sampling setting.

    python benchmarks/sampling.py
    python benchmarks/sampling.py --model model.gguf   Decoding rates instead, as shares of greedy

Without a model, a row of logits follows Zipf's law, as a trained model's does, or is normal, as
random weights give. "shortlist" is the search for the largest logits, which a GPU does itself.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import numpy as np

from bee_core import Engine
from bee_core._sampling import Candidates
from bee_core.engine.sampler import Logits, Sampler
from bee_core.host_rows import HostRows
from bee_core.plugins.registry import Registry

SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "defaults": {},
    "--top-k 0": {"top_k": 0},
    "--top-k 0 --min-p 0": {"top_k": 0, "min_p": 0},
    "no filter": {"top_k": 0, "top_p": 1, "min_p": 0},
    "--top-k 1000": {"top_k": 1000},
    "presence penalty": {"presence_penalty": 1.5},
    "DRY": {"dry_multiplier": 0.8},
    "5 log-probabilities": {"top_logprobs": 5},
    "--top-nsigma 1": {"top_nsigma": 1},
    "--mirostat 2": {"mirostat": 2},
    "--top-k 0 --typical 0.9": {"top_k": 0, "typical_p": 0.9},
}


class Words:
    end_tokens: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return 2**31 - 1

    def piece(self, token: int, special: bool = False) -> bytes:
        return b"word"


def microseconds(row: np.ndarray, options: dict[str, Any], repetitions: int) -> list[float]:
    options, width = dict(options), len(row)
    logprobs = options.pop("top_logprobs", None)
    settings = Registry.discover(installed=False).settings(**options)
    sampler = Sampler(settings, Words(), width, None, logprobs)  # type: ignore[arg-type]
    scratch, times = Candidates(width), []
    history = np.random.default_rng(0).integers(0, width, 4096 + repetitions, np.int32)
    for length in range(4096, len(history)):
        began = time.thread_time()
        logits = Logits(HostRows(row[None]), [sampler], scratch)
        listed = time.thread_time()
        sampler.logprobs(logits, 0, sampler.choose(logits, 0, history[:length], None))
        times.append((listed - began, time.thread_time() - listed))
    return [1e6 * statistics.median(column) for column in zip(*times, strict=True)]


def rates(engine: Engine, rounds: int) -> dict[str, float]:
    """Tokens a second. The settings take turns, so that all meet the same load."""
    ask = [{"role": "user", "content": "Write a long story, and file it."}]
    story = {"type": "string", "minLength": 400}  # So that each reply runs to its limit.
    schema = {"type": "object", "properties": {"story": story}, "required": ["story"]}
    tool = {"type": "function", "function": {"name": "file", "parameters": schema}}
    settings: dict[str, dict[str, Any]] = SETTINGS | {
        "JSON schema": {"json_schema": schema},
        "tool call": {"tools": [tool], "tool_choice": "required"},
    }
    found: dict[str, list[float]] = {name: [] for name in settings}
    for seed in range(rounds):
        for name, options in settings.items():
            result = engine.generate(ask, max_tokens=32, seed=seed, ignore_eos=True, **options)
            found[name].append(result.timings["predicted_per_second"])
    return {name: statistics.median(each) for name, each in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--repetitions", type=int, default=200)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=-1)
    arguments = parser.parse_args()
    if arguments.model:
        with Engine.load(arguments.model, ctx_size=1024, threads=arguments.threads) as engine:
            found = rates(engine, arguments.rounds)
        for name, rate in found.items():
            print(f"{name:26}{rate:8.1f} tokens/s {rate / found['greedy']:5.0%}")
        return
    chance = np.random.default_rng(0)
    zipf = -1.5 * np.log(chance.permutation(arguments.vocabulary) + 1)
    rows = [row.astype(np.float32) for row in (zipf, chance.normal(size=arguments.vocabulary))]
    print(
        "| Setting | Zipf: shortlist | choice | Normal: shortlist | choice |\n|---|--:|--:|--:|--:|"
    )
    for name, options in SETTINGS.items():
        times = [t for row in rows for t in microseconds(row, options, arguments.repetitions)]
        print(f"| {name} | {' | '.join(f'{each:.0f}' for each in times)} |")


if __name__ == "__main__":
    main()
