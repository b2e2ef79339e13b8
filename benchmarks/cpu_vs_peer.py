"""Time Bee and llama.cpp in turns on the CPU, and print a Markdown table of both.

    python benchmarks/cpu_vs_peer.py --peer-python PEER_VENV/bin/python a.gguf b.gguf

peer_bench.py says how to install the peer, and synth_gguf.py writes models of published shapes.
Each figure is the median over the rounds. Decoding's share of bandwidth is the weight bytes that
one token reads, times tokens per second, over the best rate of read_bandwidth.c.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from bee_core.loading.gguf_file import open_gguf

HERE = Path(__file__).resolve().parent


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def read_bandwidth(threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "read_bandwidth"
        output_of("cc", "-O2", "-pthread", HERE / "read_bandwidth.c", "-o", program)
        return float(output_of(program, threads))


def bytes_per_token(model: Path) -> float:
    file = open_gguf(model)
    chosen = file.number("expert_used_count", 1) / file.number("expert_count", 1)
    looked_up = "token_embd.weight" if "output.weight" in file.weights else None
    return sum(
        weight.nbytes * (chosen if "_exps" in name else 1)
        for name, weight in file.weights.items()
        if name != looked_up
    )


def measure(model: Path, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Tokens per second, by test and engine."""
    tests = ["-p", args.p, "-n", args.n, "--verify", args.verify, "-d", args.d, "-r", args.r]
    commands = {
        "peer": [args.peer_python, HERE / "peer_bench.py"],
        "bee": [Path(sys.executable).with_name("bee"), "bench", "--json", "--backend", "cpu"],
    }
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(args.rounds):
        for engine in sorted(commands, reverse=turn % 2 == 0):
            for result in json.loads(
                output_of(*commands[engine], "-m", model, "-t", args.t, *tests)
            ):
                rates[result["test"]][engine].append(result["tokens_per_second"])
    return {
        test: {engine: statistics.median(values) for engine, values in engines.items()}
        for test, engines in rates.items()
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer-python", required=True, help="a Python with llama-cpp-python")
    for flag, default, meaning in (
        ("-t", 2, "threads"),
        ("-p", 512, "tokens to prefill; 0 skips the test"),
        ("-n", 32, "tokens to decode; 0 skips the test"),
        ("--verify", 8, "rows to verify at once; 0 skips the test"),
        ("-d", 0, "tokens in the cache beforehand"),
        ("-r", 3, "repeats of each test in a round"),
        ("--rounds", 3, "turns that each engine takes"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default {default})")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    bandwidth = read_bandwidth(args.t)
    print(f"{args.t} threads read memory at {bandwidth / 1e9:.1f} GB/s.\n")
    print(
        "| Model | Test | llama.cpp, tokens/s | Bee, tokens/s | Ratio | Bee's share of bandwidth |"
    )
    print("|---|---|---:|---:|---:|---:|")
    for model in args.models:
        for test, rates in measure(model, args).items():
            peer, bee = rates["peer"], rates["bee"]
            share = f"{bee * bytes_per_token(model) / bandwidth:.0%}" if test[:2] == "tg" else ""
            cells = [model.stem, test, f"{peer:.1f}", f"{bee:.1f}", f"{bee / peer:.2f}x", share]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
