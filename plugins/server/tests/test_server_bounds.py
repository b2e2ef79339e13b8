"""No request and no connection costs other clients more than its share."""

import asyncio
import base64
import contextlib
import json
import random
import resource
import socket
import threading
import tracemalloc
from concurrent.futures import CancelledError

import pytest
from bee_server import limits
from bee_server.images import Images
from bee_server.web import answers, connections
from bee_server.web import body as web_body
from bee_server.web.events import Event, EventStream
from bee_server.workers import LARGE_BYTES, Workers, stop_if_abandoned

from bee_core import RequestError

LONG = "lorem ipsum " * 100_000
USER = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "function": {"name": "write", "arguments": json.dumps({"text": LONG})}}
AS_IMAGE = {"type": "image", "source": {"type": "base64", "data": LONG}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"content": [AS_IMAGE]}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [USER, {"role": "assistant", "tool_calls": [CALL]}]}),
        ("/v1/chat/completions", {"messages": [USER | {"reasoning_content": LONG}]}),
        ("/v1/chat/completions", {"messages": [USER | {"type": "image", "content": LONG}]}),
        ("/apply-template", {"messages": [USER], "tools": [{"name": "f", "description": LONG}]}),
        ("/apply-template", {"messages": [USER], "chat_template_kwargs": {LONG: 1}}),
        ("/v1/messages", {"messages": [USER, {"role": "assistant", "content": [USE]}, USER]}),
        ("/v1/messages/count_tokens", {"messages": [USER], "system": LONG}),
        ("/v1/responses", {"input": "Hi", "instructions": LONG}),
        ("/v1/completions", {"prompt": [LONG[:500_000]] * 3}),
        ("/completion", {"prompt": "a", "logit_bias": [[LONG, 1]]}),
        ("/tokenize", {"content": LONG}),
        ("/tokenize", {"content": LONG * 11}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_all_text_counts_on_every_route_before_it_is_tokenized(client, monkeypatch, path, body):
    monkeypatch.setattr(client.engine.vocabulary, "encode", None)
    assert "many times over" in client.refusal(path, **body)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": LONG}]}]},
        {"messages": [{"content": [{"type": "tool_result", "content": [AS_IMAGE]}]}]},
        {"input": [{"output": [{"type": "input_image", "image_url": LONG}]}]},
    ],
)
def test_images_are_not_text(body):
    assert limits.read_body(bytearray(json.dumps(body).encode()), 4096).values == body


@pytest.mark.parametrize("item", ["0", "[]"])
def test_a_body_of_countless_values_is_not_parsed(client, monkeypatch, item):
    monkeypatch.setattr(limits, "parse_body", None)
    reply = client.post("/detokenize", content='{"tokens": [' + f"{item}," * (2**20 + 1) + "0]}")
    assert (reply.status_code, "Split the request" in reply.text) == (400, True)


def test_only_what_is_outside_strings_counts_as_structure(monkeypatch):
    chance = random.Random(0)
    monkeypatch.setattr(limits, "MOST_NESTS", 1)
    monkeypatch.setattr(limits, "MOST_VALUES", 3)
    for size in range(1, 200):
        monkeypatch.setattr(limits, "_SCAN_BYTES", size % 9 + 1)
        texts = ["".join(chance.choices('\\",[{:\n', k=chance.randrange(9))) for _ in range(5)]
        limits._check_structure(bytearray(json.dumps(texts[:4]).encode()))
        with pytest.raises(RequestError, match="values"):
            limits._check_structure(bytearray(json.dumps(texts).encode()))


@pytest.fixture
def connect():
    """connect(client, sent) opens a connection that stays until the test ends."""
    with contextlib.ExitStack() as stack:

        def connect(client, sent=b""):
            address = client.base_url.host, client.base_url.port
            connection = stack.enter_context(socket.create_connection(address, timeout=20))
            connection.sendall(sent)
            return connection

        yield connect


def head(length):
    return b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


def test_idle_and_slow_connections_give_way_and_a_reply_does_not(start, connect, monkeypatch):
    monkeypatch.setattr(connections, "MOST_DESCRIPTORS", 16)
    client = start("-np", 2, "--max-queue", 0)
    with client.stream("POST", "/completion", json={"prompt": "a", "pause": 0.01, "stream": True}):
        idlers = [connect(client, sent) for sent in (b"", b"GET /he", head(9) + b"{") * 10]
        assert client.ask("/completion", prompt="b", script="Served")["content"] == "Served"
        with contextlib.suppress(ConnectionResetError):
            assert [each.recv(1) for each in idlers[:3]] == [b""] * 3
        assert client.engine.usage().running == 1


def test_the_limit_on_descriptors_is_raised():
    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        connections.raise_descriptor_limit()
        assert connections.Connections().most == min(hard, 8192) // 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_large_bodies_in_memory_are_bounded_and_small_ones_pass(start, connect, monkeypatch):
    monkeypatch.setattr(web_body, "FULL_BODIES", 0.5)
    client = start("--max-body-mib", 1)
    slow = connect(client, head(1 << 20) + b" " * 600_000)
    client.wait_until(lambda: client.server.app._bodies._held == 600_000)
    assert "large requests" in client.refusal("/tokenize", 503, content="a" * 300_000)
    assert client.ask("/tokenize", content="a") == {"tokens": [97]}
    slow.close()
    client.wait_until(lambda: not client.server.app._bodies._held)


def test_a_client_that_does_not_read_holds_no_place_in_the_queue(start, connect):
    client = start("-np", 1, "--max-queue", 0)
    body = {"prompt": "a", "n_probs": 100, "n_predict": 1500, "stream": True}
    data = json.dumps(body | {"reasoning_loop_guard": "off"}).encode()
    assert connect(client, head(len(data)) + data).recv(12) == b"HTTP/1.1 200"
    client.wait_until(lambda: not client.server.app._admitted)
    assert client.ask("/completion", prompt="b", script="Served")["content"] == "Served"
    assert len(client.server.app._replies) >= 1


def test_a_fast_stream_neither_keeps_the_event_loop_nor_piles_up():
    made, sizes = [], []

    async def events():
        for number in range(1000):
            made.append(number)
            yield Event({"text": "x" * 1000})

    async def send(message):
        sizes.append(len(message.get("body", b"")))
        if len(sizes) == 2:  # A slow reader.
            await asyncio.sleep(0.02)
            assert len(made) < 100

    asyncio.run(EventStream(send, "/", 10, 10).run(events()))
    assert max(sizes) < 40_000 < 1_000_000 < sum(sizes)


def test_large_bodies_take_turns_and_work_stops_when_its_client_leaves():
    began, release, outcomes = threading.Event(), threading.Event(), []
    images = Images({"media_path": None, "media_hosts": (), "max_body_mib": 1})

    def first():
        part = images.inline(base64.b64encode(b"picture").decode())
        outcomes.append(part["image"]())
        began.set()
        release.wait(20)
        try:
            part["image"]()
        except CancelledError:
            outcomes.append("stopped")

    async def scenario():
        workers = Workers()
        works = first, lambda: outcomes.append("second")
        tasks = [asyncio.create_task(workers.run(work, LARGE_BYTES + 1)) for work in works]
        await workers.run(began.wait)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        release.set()
        await workers.run(stop_if_abandoned, LARGE_BYTES + 1)

    asyncio.run(scenario())
    assert outcomes == [b"picture", "stopped"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/completion"])
def test_log_probabilities_are_never_whole_in_memory(client, monkeypatch, path):
    body = {"messages": [USER], "prompt": "a", "max_tokens": 50, "n_probs": 100, "seed": 1}
    monkeypatch.setattr(answers, "CHUNK_BYTES", 1 << 14)
    client.ask(path, **body | {"max_tokens": 1})
    tracemalloc.start()
    try:
        with client.stream("POST", path, json=body) as reply:
            nbytes = sum(map(len, reply.iter_bytes()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert nbytes > 300_000
    assert peak < 3 * nbytes  # As objects, they take ten times as much.


def test_an_answer_in_chunks_is_the_same_json(client, monkeypatch):
    def value(kind):
        rows = [{"a": [[0.5, None]] * 70, "é\n": {}}, [], kind(range(3)), kind([])]
        return {"rows": rows, "ids": list(range(9000)), "long": kind(rows[:2] * 40)}

    assert json.loads(b"".join(answers._parts(value(iter)))) == value(list)
    whole = client.post("/tokenize", json={"content": "é the " * 50, "with_pieces": True})
    monkeypatch.setattr(answers, "CHUNK_BYTES", 100)
    chunked = client.post("/tokenize", content=whole.request.content)
    assert (chunked.content, chunked.headers["transfer-encoding"]) == (whole.content, "chunked")
