"""What goes wrong with the server itself is told to its clients and its operator."""

import os
import shutil
import signal

import httpx
import pytest

from bee_core.testing.tiny_models import write_tiny_model

HANGING_PLUGIN = """
import ctypes, sys
from bee_core import hookimpl
from bee_core.contracts.steering import GuardType

BEE_CONTRACT = 1

def review(token):
    while True:  # In native code, where no Python handler of a signal can run.
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libc.pthread_mutex_init(mutex, None)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)

@hookimpl
def bee_guards():
    return [GuardType("hang", "", lambda context: sys.modules[__name__])]
"""


@pytest.mark.parametrize("damage", ["copy", "truncate"])
def test_an_overwritten_model_is_refused_and_unhealthy(start, tmp_path, damage):
    model = write_tiny_model(tmp_path / "served.gguf")
    client = start(model=model)
    assert client.get("/health").status_code == 200
    if damage == "copy":
        shutil.copyfile(write_tiny_model(tmp_path / "newer.gguf", seed=1), model)
    else:
        os.truncate(model, 0)
    assert "served.gguf was overwritten" in client.refusal("/completion", 503, prompt="a")
    assert client.get("/health").status_code == 503


def test_a_slow_step_is_unhealthy_while_it_lasts(start):
    client = start("--step-timeout", 0.05)
    body = {"prompt": "a", "pause": 1, "n_predict": 1, "stream": True}
    with client.stream("POST", "/completion", json=body):
        client.wait_until(lambda: "--step-timeout" in client.get("/health").text)
    client.wait_until(lambda: client.get("/health").status_code == 200)


@pytest.mark.slow
def test_a_hung_step_does_not_outlive_sigterm(launch, tiny_path, tmp_path):
    (tmp_path / "hang.py").write_text(HANGING_PLUGIN)
    (info := tmp_path / "hang-0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hang\nVersion: 0.1\n")
    (info / "entry_points.txt").write_text("[bee]\nhang = hang\n")
    flags = ("-m", tiny_path(), "-t", 1, "--port", 0, "--drain-timeout", 0)
    process, client, _ = launch(*flags, environment=os.environ | {"PYTHONPATH": str(tmp_path)})
    with pytest.raises(httpx.ReadTimeout):
        client.post("/completion", json={"prompt": "a"}, timeout=1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 1
    assert "has not ended" in process.stderr.read()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_stream_that_outlasts_the_drain_ends_with_an_error(start, path):
    client = start("--drain-timeout", 0)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3000, "pause": 0.01}
    with client.stream("POST", path, json=body | {"stream": True}) as reply:
        client.server.drain()
        reply.read()
    assert "shutting down" in client.events(reply)[-1]["error"]["message"]
