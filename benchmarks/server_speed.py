"""What HTTP costs one stream, and what four streams gain over one.

    python benchmarks/server_speed.py http MODEL.gguf
    python benchmarks/server_speed.py parallel MODEL.gguf

Rates are tokens over the client's own time, from sending the request to reading its last byte.
The two sides take turns, and the median of the rounds' ratios is reported.
"""

from __future__ import annotations

import argparse
import http.client
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from server_process import serving

from bee_core import Engine

TOPICS = ("bees", "rivers", "glass", "chess")


def conversation(topic: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write a long essay on {topic}."}]


def over_http(port: int, topic: str, options: dict[str, Any]) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = {"messages": conversation(topic), "stream": True, **options}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    chunks = [json.loads(line[6:]) for line in connection.getresponse() if line[:7] == b"data: {"]
    connection.close()
    assert chunks[-1]["timings"]["predicted_n"] == options["max_tokens"]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def compare(sides: dict[str, Callable[[], list[str]]], tokens: int, rounds: int) -> None:
    """Each side returns its replies. The second's rate is given as a share of the first's."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(0.25)  # So that nothing of the last turn is still running.
            began = time.perf_counter()
            replies = side()
            rates[name].append(len(replies) * tokens / (time.perf_counter() - began))
    for name, each in rates.items():
        print(f"{name:<16}{statistics.median(each):8.1f} tokens/s")
    ratios = [second / first for first, second in zip(*rates.values(), strict=True)]
    print(f"ratio {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=("http", "parallel"))
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    options = {"max_tokens": arguments.tokens, "seed": 1, "ignore_eos": True}

    with serving("-m", arguments.model, "-c", 2048) as served, ThreadPoolExecutor(4) as pool:

        def streams(count: int, **more: Any) -> list[str]:
            asked = options | more
            return list(pool.map(lambda t: over_http(served.port, t, asked), TOPICS[:count]))

        streams(4, max_tokens=1)  # So that every prompt is cached, and decoding is what is timed.
        if arguments.test == "parallel":
            solo = [over_http(served.port, topic, options | {"max_tokens": 8}) for topic in TOPICS]
            assert streams(4, max_tokens=8) == solo
            sides = {"one stream": lambda: streams(1), "four streams": lambda: streams(4)}
            compare(sides, arguments.tokens, arguments.rounds)
            return
        with Engine.load(arguments.model, ctx_size=2048) as engine:

            def direct() -> list[str]:
                return [engine.generate(conversation(TOPICS[0]), **options).text]

            assert direct() == streams(1)
            sides = {"Engine.generate": direct, "HTTP stream": lambda: streams(1)}
            compare(sides, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
