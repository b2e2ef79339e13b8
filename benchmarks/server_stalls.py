"""What one demanding request costs another stream and /health, and what a refusal costs.

    python benchmarks/server_stalls.py MODEL.gguf [--only WORD] [-- SERVER FLAGS]

It fails if a request at the limits pauses either for over 250 ms, or if one past them takes over
0.5 s or 100 MiB to refuse, or if memory passes the plan.
The bodies are ready beforehand, so the client's own work is not timed.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import http.client
import json
import random
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import markdown_tables
from server_process import Served, planned_mib, sampled, serving

CONTEXT, CHARACTERS, BODY_BYTES = 8192, 2**20 - 1000, 31 << 20
MOST_PAUSE, MOST_REFUSAL_SECONDS, MOST_REFUSAL_MIB = 0.25, 0.5, 100
CHAT = "/v1/chat/completions"

Case = tuple[str, dict[str, Any]]


def words(characters: int) -> str:
    """Each is new, which is the tokenizer's worst case."""
    letters = random.Random(0).choices("etaoinshr  ", k=min(characters, 2**20))
    return ("".join(letters) * (characters // 2**20 + 1))[:characters]


def chat(text: str = "Hi", /, **fields: Any) -> Case:
    return CHAT, {"messages": [{"role": "user", "content": text}], "max_tokens": 16, **fields}


def at_the_limits() -> dict[str, Case]:
    scores = {"logprobs": True, "top_logprobs": 100, "max_tokens": 50, "ignore_eos": True}
    samplers = {"top_k": 0, "typical_p": 0.9, "repeat_penalty": 1.1, "repeat_last_n": -1}
    fields = {f"field{number}": {"type": "integer"} for number in range(300)}
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 20_000
    return {
        "A prompt of 2,000 words": chat("the " * 2000),
        "Words to the text limit": chat(words(CHARACTERS)),
        "Spaces to the text limit": ("/tokenize", {"content": " " * CHARACTERS + "x"}),
        "Tokens with their pieces": (
            "/tokenize",
            {"content": words(CHARACTERS), "with_pieces": True},
        ),
        "Control text to the text limit": chat("<|im_end|>" * (CHARACTERS // 10)),
        "A million ids": ("/detokenize", {"tokens": [1000] * 10**6}),
        "40,000 messages": (CHAT, {"messages": turns[:-1]}),
        "16 choices, 100 log-probabilities": chat(n=16, **scores),
        "The same, streamed": chat(n=16, stream=True, **scores),
        "Every sampler": chat("the " * 200, dry_multiplier=1, **samplers),
        "Stop strings and biases": chat(
            stop=[f"{number:04}" * 256 for number in range(256)],
            logit_bias={str(token): 0.1 for token in range(256)},
        ),
        "A schema of 300 properties": chat(json_schema={"type": "object", "properties": fields}),
    }


def past_the_limits() -> dict[str, Case]:
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(words(4 << 20))}}
    return {
        "A body full of text": chat(words(BODY_BYTES)),
        "4 MB of tool arguments": (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        ),
        "4 MB of spaces": ("/tokenize", {"content": " " * (4 << 20)}),
        "Two million arrays": ("/completion", {"prompt": [[]] * (2 << 20)}),
    }


def call(port: int, path: str, body: bytes | None = None) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST" if body else "GET", path, body)
        reply = link.getresponse()
        while reply.read(1 << 16):
            pass
        return reply.status


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


@contextlib.contextmanager
def stream(port: int) -> Iterator[Callable[[], object]]:
    """An endless reply, and a function that waits for its next line."""
    body = {"prompt": "Once", "stream": True, "ignore_eos": True, "reasoning_loop_guard": "off"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("POST", "/completion", json.dumps(body))
        reply = link.getresponse()
        reply.readline()
        yield reply.readline


def beside(port: int, action: Callable[[], object]) -> tuple[object, float, float]:
    """The action's result, a stream's longest pause meanwhile, and /health's."""
    with (
        stream(port) as next_line,
        sampled(lambda: timed(next_line), 0) as pauses,
        sampled(lambda: timed(lambda: call(port, "/health")), 0.02) as checks,
    ):
        outcome = action()
    return outcome, max(pauses), max(checks)


def idle() -> str:
    time.sleep(2)
    return ""


def crowd(port: int) -> str:
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            link.sendall(b"POST /completion HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        return str(call(port, CHAT, json.dumps(chat()[1]).encode()))


def measure_pauses(port: int, only: str) -> bool:
    actions: dict[str, Callable[[], object]] = {"Nothing": idle}
    for name, (path, body) in at_the_limits().items():
        actions[name] = functools.partial(call, port, path, json.dumps(body).encode())
    actions["200 stalled connections"] = lambda: crowd(port)
    found = {name: beside(port, action) for name, action in actions.items() if only in name}
    rows = [
        [name, str(status), *(f"{seconds * 1000:.0f}" for seconds in times)]
        for name, (status, *times) in found.items()
    ]
    print(markdown_tables.table(["Beside", "Status", "Stream's pause, ms", "/health, ms"], rows))
    return all(max(pause, check) <= MOST_PAUSE for _, pause, check in found.values())


def measure_refusals(served: Served, only: str) -> bool:
    rows, passed = [], True
    for name, (path, body) in past_the_limits().items():
        if only in name:
            data = json.dumps(body).encode()
            with sampled(served.mib, 0.002) as memory:
                began = time.perf_counter()
                status, seconds = call(served.port, path, data), time.perf_counter() - began
            growth = max(memory) - memory[0]
            rows.append([name, str(status), f"{seconds * 1000:.0f}", f"{growth:.0f}"])
            passed &= status == 400 and seconds <= MOST_REFUSAL_SECONDS
            passed &= growth <= MOST_REFUSAL_MIB
    print(markdown_tables.table(["Refused", "Status", "ms", "MiB"], rows))
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", default="", help="the cases with this in their names")
    parser.add_argument("flags", nargs="*", help="for the server")
    args = parser.parse_intermixed_args()
    flags = ("-m", args.model, "-c", CONTEXT, *args.flags)
    with serving(*flags) as served, sampled(served.mib, 0.02) as memory:
        refusals = measure_refusals(served, args.only)
        print()
        pauses = measure_pauses(served.port, args.only)
    plan = planned_mib(*flags)
    print(f"\npeak: {max(memory):.0f} MiB, against a plan of {plan:.0f}")
    sys.exit(not (refusals and pauses and max(memory) <= plan))


if __name__ == "__main__":
    main()
