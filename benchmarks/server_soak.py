"""Mixed requests from 16 clients, of which some hang up, stall or send nonsense, to a server.

    python benchmarks/server_soak.py [--requests 1000] [--within-context]

The model is a tiny random one. It fails on a 500, a stuck slot, a starved request, or memory
that keeps growing or passes the plan.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from server_process import planned_mib, sampled, serving

from bee_core.testing.tiny_models import write_tiny_model

CLIENTS, PARTS = 16, 5
# A request is starved if so many replies that were asked for after it end before it does.
MOST_OVERTAKERS = 6 * CLIENTS
# The parts that warm up, and the share by which resident memory may grow after them.
GROWTH_WITHIN_CONTEXT = 1, 0.05
# The allocator keeps, for each of the server's threads, the freed memory in which it tokenised its
# longest prompt. Overlong ones are rare, so the threads take hundreds of requests to reach that.
GROWTH_WITH_OVERLONG = 2, 0.1
MALFORMED = (b'{"messages": [', b"\xff", b"[" * 5000, b"[]", b'{"messages": 1}', b'{"top_k": "a"}')


class Visit(NamedTuple):
    outcome: str
    began: float
    ended: float


def request(chance: random.Random, overlong: bool) -> tuple[str, dict[str, Any]]:
    words = "".join(chance.choices("abc de🐝", k=chance.choice([5, 50, 200])))
    if chance.random() < 0.03 and overlong:
        words *= 500  # Beyond the context.
    elif chance.random() < 0.1:  # Up to most of the context, which four slots share.
        words = "".join(chance.choices("abc de", k=chance.randrange(600, 1400)))
    chat = {"messages": [{"role": "user", "content": "Be brief. " * 8 + words}]}
    schema = {"type": "object", "properties": {f"field{chance.randrange(99)}": {"enum": [1, 2]}}}
    kinds: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", chat | {"logprobs": True, "n": 2}),
        ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 20, "n": 6}),
        ("/v1/chat/completions", chat | {"json_schema": schema}),
        ("/v1/chat/completions", chat | {"tools": [{"name": "f", "parameters": schema}]}),
        ("/v1/messages", chat),
        ("/v1/responses", {"input": words}),
        ("/v1/completions", {"prompt": words, "stop": ["a"]}),
        ("/completion", {"prompt": words, "grammar": "root ::= [a-z]+"}),
        ("/tokenize", {"content": words}),
    ]
    path, body = chance.choice(kinds)
    return path, body | {"max_tokens": chance.randrange(1, 40), "stream": chance.random() < 0.5}


def visit(port: int, seed: int, overlong: bool, stalled: contextlib.ExitStack) -> str:
    """Make one request, and name its outcome. A client that stalls stays until `stalled` closes."""
    chance = random.Random(seed)
    (path, body), fate = request(chance, overlong), chance.random()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    if fate > 0.94:
        stalled.callback(connection.close)
        if fate > 0.97:
            connection.request("POST", path, "{", {"Content-Length": "99"})
        else:
            connection.request("POST", path, json.dumps(body | {"stream": True, "n_probs": 100}))
        return "stalled"
    try:
        if fate < 0.15:
            connection.request("POST", path, json.dumps(body | {"max_tokens": -1}))
            time.sleep(chance.random() * 0.1)
            return "hung up"
        if fate < 0.2:
            connection.request("POST", path, "{", {"Content-Length": "99"})
            return "hung up"
        connection.request(
            "POST", path, chance.choice(MALFORMED) if fate < 0.3 else json.dumps(body)
        )
        reply = connection.getresponse()
        return "500" if b"server_error" in reply.read() else str(reply.status)
    except TimeoutError:
        return "starved"
    finally:
        connection.close()


def run_part(port: int, seeds: range, overlong: bool) -> list[Visit]:
    def timed(seed: int) -> Visit:
        began = time.monotonic()
        return Visit(visit(port, seed, overlong, stalled), began, time.monotonic())

    with contextlib.ExitStack() as stalled, ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(timed, seeds))


def most_overtakers(visits: list[Visit]) -> int:
    served = [each for each in visits if each.outcome == "200"]
    return max(
        sum(other.began > each.began and other.ended < each.ended for other in served)
        for each in served
    )


def fetch(port: int, path: str) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path)
    return connection.getresponse().read().decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument(
        "--within-context", action="store_true", help="send no overlong prompt; allow less growth"
    )
    args = parser.parse_args()
    count, overlong = args.requests, not args.within_context
    warm_parts, most_growth = GROWTH_WITH_OVERLONG if overlong else GROWTH_WITHIN_CONTEXT
    visits: list[Visit] = []
    memory = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder) / "tiny.gguf", "qwen3", width=64, heads=2)
        flags = ("-m", model, "-t", 1, "-c", 2048, "-np", 4, "--spec-type", "copyspec")
        plan = planned_mib(*flags)
        with serving(*flags, "--metrics") as served, sampled(served.mib, 0.02) as samples:
            for part in range(PARTS):
                visits += run_part(served.port, range(part, count, PARTS), overlong)
                memory.append(served.mib())
            time.sleep(1)
            metrics = fetch(served.port, "/metrics").splitlines()
            stuck = sum(float(m.split()[1]) for m in metrics if m.startswith("llamacpp:requests_"))
            tracebacks = served.log.read_text().count("Traceback")
    outcomes, overtakers = Counter(each.outcome for each in visits), most_overtakers(visits)
    print("outcomes:", ", ".join(f"{name}: {n}" for name, n in sorted(outcomes.items())))
    print(f"requests left: {stuck:.0f}; tracebacks in the log: {tracebacks}")
    print("resident MiB after each fifth:", ", ".join(f"{each:.1f}" for each in memory))
    print(f"peak: {max(samples):.0f} MiB, against a plan of {plan:.0f}")
    print(f"most replies that overtook one request: {overtakers}")
    starved = outcomes["starved"] or overtakers > MOST_OVERTAKERS
    grew = memory[-1] > memory[warm_parts - 1] * (1 + most_growth)
    sys.exit(bool(outcomes["500"] or stuck or tracebacks or starved or grew or max(samples) > plan))


if __name__ == "__main__":
    main()
