"""Seconds from a warm start to the first token of a chat reply, beside llama-cpp-python.

python benchmarks/startup.py MODEL.gguf --peer-python PEER/bin/python
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time

PEER = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=2048, n_threads=int(sys.argv[2]), verbose=False)
model.create_chat_completion([{"role": "user", "content": "Hello"}], max_tokens=1)
"""


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("-t", "--threads", default="2")
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    args = parser.parse_args()
    bee = [sys.executable, "-m", "bee_core", "run", "-m", args.model, "--backend", "cpu"]
    bee += ["-c", "2048", "-t", args.threads, "-p", "Hello", "-n", "1"]
    peer = [args.peer_python, "-c", PEER, args.model, args.threads]
    # The first pair warms the file cache and is left out.
    pairs = [(seconds(bee), seconds(peer)) for _ in range(args.repetitions + 1)][1:]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"Bee {ours:.2f} s, llama.cpp {theirs:.2f} s: {ours / theirs:.2f}x the time")


if __name__ == "__main__":
    main()
