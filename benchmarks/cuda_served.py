"""On a card: the rates that users get through Engine and HTTP, with sampling and several clients.

    python benchmarks/synth_gguf.py qwen3-8b 8b.gguf
    python benchmarks/cuda_served.py 8b.gguf [--plain 27b.gguf 35b.gguf]

Prompts are random tokens, so none is found in the prompt cache.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from server_process import serving

from bee_core import Engine

REPLY_TOKENS, REPEATS = 200, 3
SAMPLINGS: dict[str, dict[str, Any]] = {
    "Default sampling": {},
    "Top-k 0, top-p 0.95": {"top_k": 0, "top_p": 0.95, "min_p": 0},
    "Top-k 0, top-p 1": {"top_k": 0, "top_p": 1.0, "min_p": 0},
    "Presence penalty": {"presence_penalty": 1.5, "top_k": 20},
    "DRY": {"dry_multiplier": 0.8},
    "5 log-probabilities": {"top_logprobs": 5},
}
NEARLY_ANYTHING = "root ::= [^\\n]{4000,}"

random = np.random.default_rng(0)
Row = tuple[str, str]


def prompt(length: int) -> list[int]:
    return [int(token) for token in random.integers(300, 40_000, length)]


def decode_rate(engine: Engine, **sampling: Any) -> float:
    replies = (
        engine.generate(prompt(64), max_tokens=REPLY_TOKENS, ignore_eos=True, **sampling)
        for _ in range(REPEATS)
    )
    return statistics.median(float(reply.timings["predicted_per_second"]) for reply in replies)


def first_token_seconds(engine: Engine, length: int) -> float:
    tokens, began = prompt(length), time.perf_counter()
    engine.generate(tokens, max_tokens=1)
    return time.perf_counter() - began


def parallel_rate(engine: Engine, requests: int) -> float:
    """Generated tokens over the whole time, that of the prompts included."""
    prompts, began = [prompt(128) for _ in range(requests)], time.perf_counter()
    running = [engine.submit(tokens, max_tokens=128, ignore_eos=True) for tokens in prompts]
    while engine.step():
        pass
    return sum(each.counters.predicted for each in running) / (time.perf_counter() - began)


def streamed_rate(port: int, **fields: Any) -> float:
    rates = []
    for _ in range(REPEATS):
        body = {"prompt": prompt(64), "n_predict": REPLY_TOKENS, "stream": True} | fields
        url, data = f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
        with urllib.request.urlopen(url, data) as reply:
            events = [line for line in reply if line.startswith(b"data: {")]
        rates.append(json.loads(events[-1].removeprefix(b"data: "))["timings"])
    return statistics.median(float(timings["predicted_per_second"]) for timings in rates)


def engine_rows(model: Path) -> Iterator[Row]:
    with Engine.load(model, backend="cuda", ctx_size=32768, parallel=32) as engine:
        greedy = decode_rate(engine, temperature=0)
        yield "Greedy", f"{greedy:,.0f} tokens/s"
        for name, sampling in SAMPLINGS.items():
            rate = decode_rate(engine, **sampling)
            yield name, f"{rate:,.0f} tokens/s, {rate / greedy:.0%} of greedy"
        for length in (40, 500):  # Each length comes once, as a user's would.
            times = [first_token_seconds(engine, n) for n in range(length - 10, length + 10, 2)]
            yield f"First token, {length} tokens", f"{1000 * statistics.median(times):.1f} ms"
        for requests in (4, 16, 32):
            rate = statistics.median(parallel_rate(engine, requests) for _ in range(REPEATS))
            yield f"{requests} requests of 128 in and 128 out", f"{rate:,.0f} tokens/s"


def http_rows(model: Path) -> Iterator[Row]:
    with serving("-m", model, "--backend", "cuda", "-c", 16384, "--spec-type", "none") as server:
        free = streamed_rate(server.port, ignore_eos=True)
        yield "One HTTP stream", f"{free:,.0f} tokens/s"
        rate = streamed_rate(server.port, grammar=NEARLY_ANYTHING)
        yield "Under a grammar", f"{rate:,.0f} tokens/s, {rate / free:.0%} of that"


def plain_rows(models: list[Path]) -> Iterator[Row]:
    for model in models:
        with Engine.load(model, backend="cuda", ctx_size=4096) as engine:
            yield f"Greedy, {model.stem}", f"{decode_rate(engine, temperature=0):,.0f} tokens/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--plain", type=Path, nargs="*", default=[], help="only decode these")
    args = parser.parse_args()
    print("| Test | Bee |\n|---|--:|")
    for rows in (engine_rows(args.model), http_rows(args.model), plain_rows(args.plain)):
        for name, figure in rows:
            print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
