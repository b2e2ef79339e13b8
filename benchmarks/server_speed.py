"""What HTTP or a grammar costs one stream, and what four streams gain over one.

    python benchmarks/server_speed.py http MODEL.gguf
    python benchmarks/server_speed.py parallel MODEL.gguf
    python benchmarks/server_speed.py grammar MODEL.gguf

Rates are tokens over the client's own time, from sending the request to reading its last byte.
The two sides take turns, and the median of the rounds' ratios is reported.
"""

from __future__ import annotations

import argparse
import http.client
import json
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import markdown_tables
from server_process import serving

from bee_core import Engine

TOPICS = ("bees", "rivers", "glass", "chess")
CONTEXT = 2048


class Gain(TypedDict):
    tokens: int  # In each reply.
    rates: dict[str, float]  # Each side's median, in tokens per second.
    ratios: list[float]  # The second side's rate over the first's, in each round.


def conversation(topic: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Write a long essay on {topic}."}]


def request(tokens: int) -> dict[str, Any]:
    return {"max_tokens": tokens, "seed": 1, "ignore_eos": True}


def over_http(port: int, topic: str, tokens: int) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = {"messages": conversation(topic), "stream": True, **request(tokens)}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    chunks = [json.loads(line[6:]) for line in connection.getresponse() if line[:7] == b"data: {"]
    connection.close()
    assert chunks[-1]["timings"]["predicted_n"] == tokens
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def streams(port: int, count: int, tokens: int) -> list[str]:
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda topic: over_http(port, topic, tokens), TOPICS[:count]))


def compare(sides: dict[str, Callable[[], list[str]]], tokens: int, rounds: int) -> Gain:
    """Each side returns its replies."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(0.25)  # So that nothing of the last turn is still running.
            began = time.perf_counter()
            replies = side()
            rates[name].append(len(replies) * tokens / (time.perf_counter() - began))
    return Gain(
        tokens=tokens,
        rates={name: statistics.median(each) for name, each in rates.items()},
        ratios=[second / first for first, second in zip(*rates.values(), strict=True)],
    )


def measure_parallel(model: Path, tokens: int, rounds: int, *flags: object) -> Gain:
    with serving("-m", model, "-c", CONTEXT, *flags) as (port, _, _):
        # This also caches every prompt, so that decoding is what is timed.
        together = streams(port, 4, 8)
        assert together == [over_http(port, topic, 8) for topic in TOPICS]
        sides = {
            "One stream": lambda: streams(port, 1, tokens),
            "Four streams": lambda: streams(port, 4, tokens),
        }
        return compare(sides, tokens, rounds)


def measure_http(model: Path, tokens: int, rounds: int) -> Gain:
    with (
        serving("-m", model, "-c", CONTEXT) as (port, _, _),
        Engine.load(model, ctx_size=CONTEXT) as engine,
    ):

        def direct() -> list[str]:
            return [engine.generate(conversation(TOPICS[0]), **request(tokens)).text]

        assert direct() == streams(port, 1, tokens)
        sides = {"Engine.generate": direct, "HTTP stream": lambda: streams(port, 1, tokens)}
        return compare(sides, tokens, rounds)


def measure_grammars(model: Path, tokens: int, rounds: int) -> dict[str, Gain]:
    """The string has a least length, so no reply ends early and each token needs a new mask."""
    essay = {"type": "string", "minLength": 40 * tokens}
    schema = {"type": "object", "properties": {"essay": essay}, "required": ["essay"]}
    tools = [{"type": "function", "function": {"name": "save", "parameters": schema}}]
    kinds: dict[str, dict[str, Any]] = {
        "a schema": {"json_schema": schema},
        "a tool call": {"tools": tools, "tool_choice": "required"},
    }
    with Engine.load(model, ctx_size=CONTEXT) as engine:
        prompt = engine.prepare(conversation(TOPICS[0]), tools=tools, reasoning="off")

        def side(options: Mapping[str, Any]) -> Callable[[], list[str]]:
            def reply() -> list[str]:
                result = engine.generate(prompt, **request(tokens), **options)
                assert len(result.tokens) == tokens
                return [result.text]

            reply()  # Caches the prompt and compiles the grammar.
            return reply

        plain = side({})
        return {
            f"{model.stem}, {name}": compare(
                {"Plain": plain, "Held": side(options)}, tokens, rounds
            )
            for name, options in kinds.items()
        }


def markdown(models: Mapping[str, Gain]) -> str:
    rows = []
    for name, gain in models.items():
        rates, ratios = gain["rates"].values(), gain["ratios"]
        spread = f"{statistics.median(ratios):.2f}x", f"{min(ratios):.2f} to {max(ratios):.2f}"
        method = f"{gain['tokens']} × {len(ratios)}"
        rows.append([name, *(f"{rate:.1f}" for rate in rates), *spread, method])
    sides = next(iter(models.values()))["rates"]
    return markdown_tables.table(["Model", *sides, "Ratio", "Range", "Tokens × rounds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=("http", "parallel", "grammar"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.test == "grammar":
        print(markdown(measure_grammars(args.model, args.tokens, args.rounds)))
        return
    measure = measure_http if args.test == "http" else measure_parallel
    print(markdown({args.model.stem: measure(args.model, args.tokens, args.rounds)}))


if __name__ == "__main__":
    main()
