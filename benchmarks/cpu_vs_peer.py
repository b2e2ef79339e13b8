"""Time Bee and llama.cpp in turns on the CPU, and print a Markdown table of both.

    python benchmarks/cpu_vs_peer.py --peer-python PEER_VENV/bin/python a.gguf b.gguf

Each figure is the median over the rounds. Decoding's share of bandwidth is the weight bytes that
one token reads, times tokens per second, over the best rate of read_bandwidth.c between turns.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import markdown_tables
from commands import BEE, HERE, PEER_BENCH, output_of

from bee_core.loading.gguf_file import open_gguf

TESTS = {"pp": "Prefill", "tg": "Decode", "verify": "Verify"}


class Plan(NamedTuple):
    """A count of 0 skips its test."""

    prefill: int = 512
    decode: int = 32
    verify: int = 8
    depth: int = 0
    repeats: int = 3  # Of each test in a round.
    rounds: int = 3  # Turns that each engine takes.


class Comparison(TypedDict):
    plan: dict[str, int]
    rates: dict[str, dict[str, float]]  # Tokens per second, by test and then engine.
    bandwidth: float  # Bytes per second.
    token_bytes: int


def read_bandwidth(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "read_bandwidth"
        output_of("cc", "-O2", "-pthread", HERE / "read_bandwidth.c", "-o", program)
        return float(output_of(program, threads))


def bytes_per_token(model: Path) -> int:
    file = open_gguf(model)
    chosen = file.number("expert_used_count", 1) / file.number("expert_count", 1)
    looked_up = "token_embd.weight" if "output.weight" in file.weights else None
    return sum(
        round(weight.nbytes * (chosen if "_exps" in name else 1))
        for name, weight in file.weights.items()
        if name != looked_up
    )


def measure(model: Path, peer_python: Path, threads: int, plan: Plan) -> Comparison:
    flags = ["-m", model, "-t", threads, "-p", plan.prefill, "-n", plan.decode]
    flags += ["--verify", plan.verify, "-d", plan.depth, "-r", plan.repeats]
    commands: dict[str, list[object]] = {
        "peer": [peer_python, PEER_BENCH],
        "bee": [*BEE, "bench", "--json", "--backend", "cpu"],
    }
    bandwidth = read_bandwidth(threads)
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(plan.rounds):
        for engine in sorted(commands, reverse=turn % 2 == 0):
            for result in json.loads(output_of(*commands[engine], *flags)):
                test = TESTS[result["test"].rstrip("0123456789")]
                rates[test][engine].append(result["tokens_per_second"])
            bandwidth = max(bandwidth, read_bandwidth(threads))  # It drifts on a shared machine.
    medians = {
        test: {engine: statistics.median(values) for engine, values in engines.items()}
        for test, engines in rates.items()
    }
    return Comparison(
        plan=plan._asdict(), rates=medians, bandwidth=bandwidth, token_bytes=bytes_per_token(model)
    )


def markdown(models: Mapping[str, Comparison]) -> str:
    """The rates, then how they were measured."""
    tests = list(next(iter(models.values()))["rates"])
    rates, methods = [], []
    for name, found in models.items():
        cells = [name]
        for test in tests:
            bee, peer = found["rates"][test]["bee"], found["rates"][test]["peer"]
            cells += [f"{bee:,.1f}", f"{peer:,.1f}", f"{bee / peer:.1f}x"]
        rates.append(cells)
        methods.append([name, *_method(found)])
    headings = [heading for test in tests for heading in (test, "Peer", "Ratio")]
    method_headings = ["Tokens", "Repeats × rounds", "Bandwidth, GB/s", "Decode's share of it"]
    return "\n\n".join(
        [
            markdown_tables.table(["Model", *headings], rates),
            markdown_tables.table(["Model", *method_headings], methods),
        ]
    )


def _method(found: Comparison) -> list[str]:
    plan, decode = Plan(**found["plan"]), found["rates"].get("Decode")
    return [
        ", ".join(str(count) for count in (plan.prefill, plan.decode, plan.verify) if count),
        f"{plan.repeats} × {plan.rounds}",
        f"{found['bandwidth'] / 1e9:.1f}",
        f"{decode['bee'] * found['token_bytes'] / found['bandwidth']:.0%}" if decode else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer-python", required=True, type=Path, help="with llama-cpp-python")
    parser.add_argument("-t", dest="threads", type=int, default=2)
    for flag, field, meaning in (
        ("-p", "prefill", "tokens to prefill; 0 skips the test"),
        ("-n", "decode", "tokens to decode; 0 skips the test"),
        ("--verify", "verify", "rows to verify at once; 0 skips the test"),
        ("-d", "depth", "tokens in the cache beforehand"),
        ("-r", "repeats", "repeats of each test in a round"),
        ("--rounds", "rounds", "turns that each engine takes"),
    ):
        default = Plan._field_defaults[field]
        parser.add_argument(
            flag, dest=field, type=int, default=default, help=f"{meaning} (default {default})"
        )
    args = parser.parse_args()
    plan = Plan(*(getattr(args, field) for field in Plan._fields))
    found = {each.stem: measure(each, args.peer_python, args.threads, plan) for each in args.models}
    print(markdown(found))


if __name__ == "__main__":
    main()
