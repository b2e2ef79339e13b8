"""Time each cache type at a depth, beside f16 and llama.cpp, and print a Markdown table.

    python benchmarks/cache_speed.py MODEL.gguf --peer-python PEER_VENV/bin/python

Decoding runs through the whole engine, and for long enough to seal pages. Each token is timed.
The types take turns, so all of their caches are in memory at once.
"""

import argparse
import contextlib
import functools
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import markdown_tables
import numpy as np
from commands import PEER_BENCH, output_of

from bee_core import Engine, Stream

TYPES = "turbo4,turbo3,turbo2,turbo3_tcq,turbo2_tcq,q8_0"
PEER_TYPES = "f16,q8_0,q4_0"
# At depth, this can be its fastest way to decode. Its quantised values need flash attention.
PEER_WITHOUT_FLASH = {"f16, -fa off": ("-fa", "off")}
PEER_PREFIX = "llama.cpp "
GREEDY = {"temperature": 0, "ignore_eos": True}
TURN_TOKENS = 8


class Plan(NamedTuple):
    """Counts of tokens."""

    depth: int = 4096
    decode: int = 256
    prefill: int = 128
    peer_decode: int = 32  # It seals nothing, so its tokens all cost the same.


class Speed(TypedDict):
    decode: float  # Tokens per second.
    prefill: float
    p99: NotRequired[float]  # The 99th-percentile token's time over the median's.


def measure(
    model: Path, cache_types: Sequence[str], threads: int, plan: Plan, backend: str = "cpu"
) -> dict[str, Speed]:
    random = np.random.default_rng(0)
    prompt, more = (random.integers(0, 256, n).tolist() for n in (plan.depth, plan.prefill))
    context = plan.depth + plan.decode + plan.prefill + 2
    load = functools.partial(Engine.load, model, backend=backend, ctx_size=context, threads=threads)
    with contextlib.ExitStack() as loaded:
        engines = [loaded.enter_context(load(cache_type_k=t, cache_type_v=t)) for t in cache_types]
        streams = [e.stream(prompt, max_tokens=plan.decode + 1, **GREEDY) for e in engines]
        timings = _decode_in_turns(streams, plan.decode)
        speeds = {}
        for name, engine, stream, seconds in zip(
            cache_types, engines, streams, timings, strict=True
        ):
            longer = prompt + stream.result.tokens + more
            prefill = engine.generate(longer, max_tokens=1, **GREEDY).timings["prompt_per_second"]
            median, p99 = np.quantile(seconds, [0.5, 0.99])
            decode = len(seconds) / sum(seconds)
            speeds[name] = Speed(decode=decode, prefill=prefill, p99=float(p99 / median))
    return speeds


def _decode_in_turns(streams: Sequence[Stream], tokens: int) -> list[list[float]]:
    """Each token's seconds. In turns, because a shared machine's speed drifts within a minute."""
    for stream in streams:
        next(stream)  # The first token waits for the prompt.
    seconds: list[list[float]] = [[] for _ in streams]
    for done in range(0, tokens, TURN_TOKENS):
        for stream, own in zip(streams, seconds, strict=True):
            for _ in range(min(TURN_TOKENS, tokens - done)):
                start = time.perf_counter()
                next(stream)
                own.append(time.perf_counter() - start)
    return seconds


def measure_peer(
    model: Path, cache_types: Sequence[str], threads: int, plan: Plan, python: Path
) -> dict[str, Speed]:
    cases = {name: ("-ctk", name, "-ctv", name) for name in cache_types}
    flags = ["-m", model, "-t", threads, "-d", plan.depth, "-p", plan.prefill, "-r", 1]
    flags += ["-n", plan.peer_decode]
    speeds = {}
    for name, own_flags in {**cases, **PEER_WITHOUT_FLASH}.items():
        results = json.loads(output_of(python, PEER_BENCH, *flags, *own_flags))
        prefill, decode = (result["tokens_per_second"] for result in results)
        speeds[PEER_PREFIX + name] = Speed(decode=decode, prefill=prefill)
    return speeds


def markdown(speeds: Mapping[str, Speed]) -> str:
    """By cache type. The peer's types begin with PEER_PREFIX."""
    f16 = speeds["f16"]
    peers = [speed["decode"] for name, speed in speeds.items() if name.startswith(PEER_PREFIX)]
    rows = [
        [
            name,
            f"{speed['decode']:.1f}",
            f"{speed['decode'] / f16['decode']:.1f}x",
            *([f"{speed['decode'] / max(peers):.1f}x"] if peers else []),
            f"{speed['prefill']:.1f}",
            f"{speed['prefill'] / f16['prefill']:.1f}x",
            f"{speed['p99']:.2f}" if "p99" in speed else "",
        ]
        for name, speed in speeds.items()
    ]
    decode = ["Decode", "Of f16", *(["Of the peer's best"] if peers else [])]
    headings = ["Cache", *decode, "Prefill", "Of f16", "99th-percentile token / median"]
    return markdown_tables.table(headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = Plan()
    parser.add_argument("model", type=Path)
    parser.add_argument("--types", default=TYPES, help="Bee's cache types beside f16")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--peer-python", type=Path, help="a Python with llama-cpp-python")
    parser.add_argument("--peer-types", default=PEER_TYPES)
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("-d", type=int, default=usual.depth, help="tokens in the cache beforehand")
    parser.add_argument("-n", type=int, default=usual.decode, help="tokens to decode")
    parser.add_argument("-p", type=int, default=usual.prefill, help="tokens to prefill")
    args = parser.parse_args()

    plan = Plan(args.d, args.n, args.p)
    types = ["f16", *filter(None, args.types.split(","))]
    speeds = measure(args.model, types, args.t, plan, args.backend)
    if args.peer_python:
        speeds |= measure_peer(
            args.model, args.peer_types.split(","), args.t, plan, args.peer_python
        )
    print(markdown(speeds))


if __name__ == "__main__":
    main()
