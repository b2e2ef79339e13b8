"""Streams stay sound and alive, share the engine fairly, and end when their client leaves."""

import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bee_core import hookimpl
from bee_core.contracts.strategy import Budget, StrategyPlan, StrategyType

HI = [{"role": "user", "content": "Hi"}]


class Turnstile:
    """A strategy that drafts nothing, and holds each pass of the model until it is let through."""

    def __init__(self):
        self.open = threading.Event()
        self.passes = []  # True for prefill.

    @hookimpl
    def bee_strategies(self):
        plan = StrategyPlan(lambda runner: self, Budget(0))
        return [StrategyType("turnstile", "", lambda context: plan)]

    def observe(self, committed, taps, prefill):
        self.passes.append(prefill)
        self.open.wait(30)

    def propose(self, requests):
        return [None] * len(requests)

    def save(self, slot):
        return None

    def restore(self, slot, tokens, snapshot):
        pass


@pytest.fixture
def held(start):
    """Start a server whose engine is held at its first pass."""
    turnstile = Turnstile()
    flags = ("--spec-type", "turnstile", "-ub", 16)
    yield turnstile, lambda *more: start(*flags, *more, plugins=[turnstile])
    turnstile.open.set()


@contextlib.contextmanager
def unread(client, **body):
    """A request whose answer nobody reads. Leaving the block hangs up."""
    data = json.dumps(body).encode()
    head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(head.encode() + data)
        yield connection


def test_characters_fed_a_byte_at_a_time_arrive_whole(client):
    text = "蜜蜂 🐝 👩‍👩‍👧 é"
    chunks = client.ask("/completion", prompt="a", script=text, stream=True)
    assert len(chunks) > len(text.encode())
    assert [chunk["content"] for chunk in chunks if chunk["content"]] == list(text)
    deltas = [chunk["choices"][0]["delta"] for chunk in client.chat(script=text, stream=True)[:-1]]
    assert [delta["content"] for delta in deltas if delta.get("content")] == list(text)


def test_tokens_are_sent_as_they_are_made(client):
    body = {"prompt": "a", "pause": 0.002, "n_predict": 4000, "stream": True}
    with client.stream("POST", "/completion", json=body) as reply:
        lines = reply.iter_lines()
        assert json.loads(next(lines)[6:])["tokens_predicted"] == 1
        assert sum(slot["is_processing"] for slot in client.get("/slots").json()) == 1


@pytest.mark.parametrize(
    ("path", "ping"), [("/v1/chat/completions", ": keep-alive"), ("/v1/messages", "event: ping")]
)
def test_an_impatient_client_outlasts_a_slow_prefill(held, path, ping):
    turnstile, start = held
    client, lines = start("--sse-ping-interval", 0.02), []
    body = {"messages": HI, "stream": True, "max_tokens": 9, "script": "Done"}
    with client.stream("POST", path, json=body) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            if lines.count(ping) == 5:  # The engine has done nothing yet.
                turnstile.open.set()
    assert lines.count(ping) >= 5
    assert "stop" in "".join(lines)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_hang_up_frees_the_slot_within_a_step(held, stream, phase):
    turnstile, start = held
    client = start("-np", 1)
    if phase == "decode":
        turnstile.open.set()
    with unread(client, prompt="x" * 200, stream=stream, pause=0.002):
        client.wait_until(lambda: (phase == "prefill") in turnstile.passes)
        turnstile.open.clear()
        client.wait_until(lambda: client.engine.usage().running)
    client.wait_until(lambda: not client.server.app._admitted)
    time.sleep(0.01)
    passes = len(turnstile.passes)
    turnstile.open.set()
    client.wait_until(lambda: not client.engine.usage().running)
    assert len(turnstile.passes) <= passes + 1
    assert client.ask("/completion", prompt="a", script="Free")["content"] == "Free"


def test_a_long_prompt_does_not_stall_a_stream(held):
    turnstile, start = held
    client = start()
    with unread(client, prompt="a", stream=True):
        client.wait_until(lambda: turnstile.passes)
        with unread(client, prompt="x" * 320, n_predict=1):
            client.wait_until(lambda: client.engine.usage().waiting)
            turnstile.open.set()
            client.wait_until(lambda: turnstile.passes.count(True) > 20)
    assert turnstile.passes[1:39] == [False, True] * 19


def test_a_full_queue_is_refused_at_once(held):
    turnstile, start = held
    client = start("-np", 1, "--max-queue", 1)
    with unread(client, prompt="a"), unread(client, prompt="b"):
        client.wait_until(lambda: client.server.app._admitted == 2)
        assert "--max-queue" in client.refusal("/completion", 503, prompt="c")
        assert client.get("/health").status_code == 200
    client.wait_until(lambda: not client.server.app._admitted)
    turnstile.open.set()
    client.ask("/completion", prompt="c", n_predict=1)


def test_a_reply_that_outlasts_the_drain_gets_a_503(held):
    turnstile, start = held
    client = start("--drain-timeout", 0)
    with unread(client, prompt="a") as connection:
        client.wait_until(lambda: turnstile.passes)
        client.server.drain()
        assert connection.recv(12) == b"HTTP/1.1 503"
    turnstile.open.set()


def test_four_at_once_equal_their_solo_runs_and_a_plugins_fault_spares_them(client):
    def run(number):
        fields = {"seed": number, "n_predict": 60, "return_tokens": True, "pause": 0.0005}
        return client.ask("/completion", prompt=f"{number} " * 40 * (number + 1), **fields)

    solo = [run(number)["tokens"] for number in range(4)]
    with ThreadPoolExecutor(5) as pool:
        runs = [pool.submit(run, number) for number in range(2)]
        failure = pool.submit(client.refusal, "/completion", 500, prompt="a", script="raise")
        runs += [pool.submit(run, number) for number in range(2, 4)]
    assert [each.result()["tokens"] for each in runs] == solo
    assert len({each.result()["id_slot"] for each in runs}) > 1
    assert "ZeroDivisionError" in failure.result()


def test_progress_and_live_figures(held):
    turnstile, start = held
    turnstile.open.set()
    fields = {"stream": True, "return_progress": True, "timings_per_token": True, "n_predict": 2}
    *chunks, _ = start().ask("/completion", prompt="x" * 100, **fields)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert [each["processed"] for each in progress] == sorted({p["processed"] for p in progress})
    assert progress[0]["total"] == 100
    assert 0 < chunks[-1]["live"]["cache_bytes"] <= chunks[-1]["live"]["cache_capacity_bytes"]


def test_a_body_that_never_comes_is_timed_out(start):
    client = start("--timeout", 0.05)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(b"POST /completion HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"
