"""Batches of short texts through /v1/embeddings, on Bee and on llama-server in turns.

    python benchmarks/embedding_speed.py MODEL.gguf PATH/llama-server --threads 2

Rates are texts over the client's own time. The median of the rounds' ratios is reported, and the
least cosine between the two servers' vectors.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator

import numpy as np
from server_process import serving

WORDS = """the a of in river bee honey train coast bread oven key blue garden letter winter market
engine window story mountain quickly never carries opens finds leaves remembers before under"""


def sentences(count: int) -> list[str]:
    """Of 6 to 24 words."""
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS.split(), k=chance.randint(6, 24))) for _ in range(count)]


def embed(port: int, texts: list[str]) -> tuple[float, np.ndarray]:
    """Texts a second, and the vectors."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/embeddings", json.dumps({"input": texts}))
        body = connection.getresponse().read()
        seconds = time.perf_counter() - start
    return len(texts) / seconds, np.array([each["embedding"] for each in json.loads(body)["data"]])


@contextlib.contextmanager
def peer(program: str, model: str, threads: int, slots: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--embeddings --port {port} -t {threads} -np {slots} -c {512 * slots} --log-disable"
    with subprocess.Popen([program, "-m", model, *flags.split()]) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError, KeyError):  # It is still loading.
                    embed(port, ["ready"])
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slots", type=int, default=16, help="llama-server's -np")
    options = parser.parse_args()
    texts = sentences(options.texts)
    with (
        serving("-m", options.model, "--backend", "cpu", "-t", options.threads) as bee,
        peer(options.llama_server, options.model, options.threads, options.slots) as port,
    ):
        ours, theirs = embed(bee.port, texts)[1], embed(port, texts)[1]
        rounds = [(embed(bee.port, texts)[0], embed(port, texts)[0]) for _ in range(options.rounds)]
    rates = [statistics.median(side) for side in zip(*rounds, strict=True)]
    ratio = statistics.median(first / second for first, second in rounds)
    print(f"Bee {rates[0]:.0f} texts/s, llama.cpp {rates[1]:.0f}: {ratio:.2f}x")
    print(f"Least cosine: {(ours * theirs).sum(1).min():.5f}")


if __name__ == "__main__":
    main()
