"""Time each cache type at a depth, beside f16 and llama.cpp, and print a Markdown table.

    python benchmarks/cache_speed.py MODEL.gguf --peer-python PEER_VENV/bin/python

Decoding runs through the whole engine, and for long enough to seal pages. Each token is timed.
With --slice, MODEL.gguf is first written as that many 24ths of SmolLM2-1.7B, with random weights.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import synth_gguf
from cpu_vs_peer import output_of

from bee_core import Engine

TYPES = "turbo4,turbo3,turbo2,turbo3_tcq,turbo2_tcq,q8_0,q4_0"
GREEDY = {"temperature": 0, "ignore_eos": True}


class Speed(NamedTuple):
    decode: float  # Tokens per second.
    prefill: float
    p99: float = np.nan  # The 99th-percentile token's time over the median's.


def write_slice(path: Path, layers: int) -> None:
    """The vocabulary shrinks with the layers, so that the cache keeps its share of the work."""
    if path.exists():
        raise SystemExit(f"{path} exists. Give --slice a new file name, or leave it out.")
    sizes = {"width": 2048, "ff": 8192, "heads": 32, "kv_heads": 32, "head_dim": 64}
    shape = synth_gguf.QWEN3 | sizes | {"layers": layers, "vocab": 2048 * layers}
    synth_gguf.SHAPES["slice"] = shape | {"tied": True, "mix": "Q4_K_M"}
    with mock.patch.object(sys, "argv", ["synth_gguf.py", "slice", str(path)]):
        synth_gguf.main()


def measure(cache_type: str, args: argparse.Namespace) -> Speed:
    options = {"cache_type_k": cache_type, "cache_type_v": cache_type, "threads": args.t}
    context = args.d + args.n + args.p + 2
    with Engine.load(args.model, backend=args.backend, ctx_size=context, **options) as engine:
        random = np.random.default_rng(0)
        prompt, more = (random.integers(0, 256, count).tolist() for count in (args.d, args.p))
        stream = engine.stream(prompt, max_tokens=args.n + 1, **GREEDY)
        seconds = np.diff([time.perf_counter() for _ in stream])
        next_turn = engine.generate(prompt + stream.result.tokens + more, max_tokens=1, **GREEDY)
    median, p99 = np.quantile(seconds, [0.5, 0.99])
    return Speed(1 / seconds.mean(), next_turn.timings["prompt_per_second"], p99 / median)


def measure_peer(cache_type: str, args: argparse.Namespace) -> Speed:
    script = Path(__file__).with_name("peer_bench.py")
    flags = ["-m", args.model, "-t", args.t, "-d", args.d, "-p", args.p, "-n", args.n, "-r", 1]
    printed = output_of(args.peer_python, script, *flags, "-ctk", cache_type, "-ctv", cache_type)
    prefill, decode = (result["tokens_per_second"] for result in json.loads(printed))
    return Speed(decode, prefill)


def print_row(name: str, speed: Speed, f16: Speed) -> None:
    cells = [name]
    for rate, exact in ((speed.decode, f16.decode), (speed.prefill, f16.prefill)):
        cells += [f"{rate:.1f}", f"{rate / exact:.2f}x"]
    cells.append("" if np.isnan(speed.p99) else f"{speed.p99:.2f}")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--slice", type=int, metavar="LAYERS", help="write the model first")
    parser.add_argument("--types", default=TYPES, help="Bee's cache types beside f16")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--peer-python", help="a Python with llama-cpp-python")
    parser.add_argument("--peer-types", default="f16,q8_0,q4_0")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("-d", type=int, default=4096, help="tokens in the cache beforehand")
    parser.add_argument("-n", type=int, default=256, help="tokens to decode")
    parser.add_argument("-p", type=int, default=512, help="tokens to prefill")
    args = parser.parse_args()
    if args.slice:
        write_slice(args.model, args.slice)

    print("| Cache | Decode, tokens/s | Of f16 | Prefill, tokens/s | Of f16 | 99% token / median |")
    print("|---|---:|---:|---:|---:|---:|")
    f16 = measure("f16", args)
    print_row("f16", f16, f16)
    for name in filter(None, args.types.split(",")):
        print_row(name, measure(name, args), f16)
    for name in args.peer_types.split(",") if args.peer_python else ():
        print_row(f"llama.cpp {name}", measure_peer(name, args), f16)


if __name__ == "__main__":
    main()
