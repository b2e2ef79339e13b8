"""Seconds from a warm start to the first token of a chat reply, beside llama-cpp-python.

python benchmarks/startup.py MODEL.gguf --peer-python PEER/bin/python
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

from commands import BEE, output_of

PEER = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=2048, n_threads=int(sys.argv[2]), verbose=False)
model.create_chat_completion([{"role": "user", "content": "Hello"}], max_tokens=1)
"""


def seconds(*command: object) -> float:
    began = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - began


def measure(model: Path, peer_python: Path, threads: int, repetitions: int = 5) -> dict[str, float]:
    """Each engine's median."""
    bee = [*BEE, "run", "-m", model, "--backend", "cpu", "-c", 2048, "-t", threads]
    bee += ["-p", "Hello", "-n", 1]
    peer = [peer_python, "-c", PEER, model, threads]
    # The first pair warms the file cache and is left out.
    pairs = [(seconds(*bee), seconds(*peer)) for _ in range(repetitions + 1)][1:]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return {"bee": ours, "peer": theirs}


def sentence(found: dict[str, float]) -> str:
    ours, theirs = found["bee"], found["peer"]
    return f"Bee takes {ours:.2f} s and the peer {theirs:.2f} s: {ours / theirs:.2f}x the time."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer-python", required=True, type=Path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    args = parser.parse_args()
    print(sentence(measure(args.model, args.peer_python, args.threads, args.repetitions)))


if __name__ == "__main__":
    main()
