"""The official `ollama` and `openai` clients against real servers of tiny models."""

import contextlib
import json
import threading
import time
from types import SimpleNamespace

import httpx
import numpy as np
import ollama
import openai
import pytest
from bee_ollama.wire import keep_alive
from huggingface_hub import constants

from bee_core import Engine, hookimpl
from bee_core.cli.arguments import Arguments
from bee_core.contracts.steering import GuardType, Intervention
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import write_tiny_model

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\n<tool_call>\n"
    '{"name": <name>, "arguments": <object>}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
FIM = {f"tokenizer.ggml.fim_{role}_token_id": n for n, role in enumerate(("pre", "suf", "mid"), 1)}
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 6}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


class Puppet:
    """It makes the model say `words`, if there are any, and notes each prompt."""

    words = prompt = None

    @hookimpl
    def bee_guards(self):
        return [GuardType("puppet", "", self.start)]

    def start(self, context):
        self.prompt = context.vocabulary.decode(context.prompt, special=True)
        if self.words is None:
            return None
        tokens = (*context.vocabulary.encode(self.words, add_special=False), context.vocabulary.eos)
        force = Intervention(force=tokens)
        return SimpleNamespace(review=lambda token: force, advance=lambda *_: None, report=dict)


@contextlib.contextmanager
def serving(*flags, plugins=()):
    server_type = pytest.importorskip("bee_server.serve").Server
    registry = Registry.discover(plugins)
    words = ["--port", "0", "--backend", "cpu", "-t", "1", "-c", "1024", *map(str, flags)]
    server = server_type(Arguments(registry, registry.commands["serve"]).parse(words, {}), registry)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        while not server.ready.wait(0.05):
            assert thread.is_alive()
        yield server.url
    finally:
        server.drain()
        thread.join(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    write_tiny_model(folder / "chat.gguf", "qwen3", width=64, chat_template=TEMPLATE, metadata=FIM)
    write_tiny_model(folder / "embed.gguf", "qwen3", width=64, metadata={"qwen3.pooling_type": 3})
    return folder


@pytest.fixture(scope="module")
def lone(folder):
    puppet = Puppet()
    flags = ("-m", folder / "chat.gguf", "--api-key", "k", "--api-prefix", "/x")
    with serving(*flags, plugins=[puppet]) as url:
        yield url, puppet


@pytest.fixture
def puppet(lone):
    lone[1].words = None
    return lone[1]


@pytest.fixture
def client(lone, puppet):
    with ollama.Client(lone[0], headers={"Authorization": "Bearer k"}, trust_env=False) as client:
        yield client


def test_a_reply_is_the_engines_whole_or_in_pieces(client, folder):
    with Engine.load(folder / "chat.gguf", backend="cpu", threads=1) as engine:
        expected = engine.generate(HI, temperature=0, max_tokens=6).text
        raw = engine.generate("Hi", temperature=0, max_tokens=6).text
        prompt_tokens = len(engine.prepare(HI))
    whole = client.chat("chat", HI, options=GREEDY, logprobs=True)
    assert (whole.message.content, whole.done_reason) == (expected, "length")
    assert (whole.prompt_eval_count, whole.eval_count, len(whole.logprobs)) == (prompt_tokens, 6, 6)
    *pieces, last = client.chat("chat.gguf:latest", HI, options=GREEDY, stream=True)
    assert "".join(piece.message.content for piece in pieces) == expected
    assert [piece.done for piece in (*pieces, last)] == [False] * len(pieces) + [True]
    assert client.generate("chat", "Hi", options=GREEDY).response == expected
    assert client.generate("chat", "Hi", options=GREEDY, raw=True).response == raw


def test_thoughts_and_calls_come_apart_and_go_back_in(client, puppet):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    puppet.words = f"<think>\nLook it up.\n</think>\n\n{call}"
    reply = client.chat("chat", HI, tools=[WEATHER], think=True)
    [made] = reply.message.tool_calls
    assert (made.function.name, made.function.arguments) == ("weather", {"city": "Oslo"})
    assert (reply.message.thinking.strip(), reply.done_reason) == ("Look it up.", "stop")
    puppet.words = "Rain."
    history = [*HI, reply.message, {"role": "tool", "tool_name": "weather", "content": "wet"}]
    assert client.chat("chat", history, tools=[WEATHER], think=False).message.content == "Rain."
    assert f"{call}<|im_end|>\n<|im_start|>tool\nwet" in puppet.prompt
    assert puppet.prompt.endswith("</think>\n\n")


def test_a_schema_and_a_suffix(client, puppet):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    reply = client.generate(
        "chat", "Hi", format=schema | {"additionalProperties": False}, think=False
    )
    assert json.loads(reply.response).keys() == {"a"}
    client.generate("chat", "def f(", suffix="): pass", options=GREEDY)
    assert puppet.prompt == "\x01def f(\x02): pass\x03"


def test_a_lone_model_is_listed_and_shown(client, folder):
    [listed], [running] = client.list().models, client.ps().models
    assert (listed.model, listed.details.family, running.context_length) == (
        "chat.gguf",
        "qwen3",
        1024,
    )
    shown = client.show("chat")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert (shown.template, shown.modelinfo["qwen3.embedding_length"]) == (TEMPLATE, 64)
    assert client.generate("chat").done_reason == "load"


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("chat", {"model": "other"}, 404, "not found"),
        ("chat", {"model": None}, 400, "model is required"),
        ("chat", {"messages": ["Hi"]}, 400, "object"),
        ("chat", {"messages": [{"role": "user", "content": 5}]}, 400, "content"),
        ("chat", {"messages": HI, "options": {"temperature": "hot"}}, 400, "temperature"),
        ("chat", {"messages": HI, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": [{"role": "user", "content": "ab" * 600}]}, 400, "context"),
        ("generate", {"prompt": "Hi", "context": [1]}, 400, "/api/chat"),
        ("embed", {"input": "Hi"}, 501, "embeddings"),
        ("create", {}, 501, "--models-preset"),
    ],
)
def test_a_fault_has_a_status_and_a_sentence(lone, puppet, path, body, status, named):
    with httpx.Client(base_url=lone[0], trust_env=False) as http:
        assert http.post(f"/api/{path}", json={"model": "chat"} | body).status_code == 401
        reply = http.post(f"/api/{path}", json={"model": "chat"} | body, headers={"x-api-key": "k"})
    assert reply.status_code == status
    assert named in reply.json()["error"]


@pytest.mark.parametrize(
    ("given", "seconds"), [("5m", 300), ("1h30m", 5400), ("-1s", -1), (0, 0), ("250ms", 0.25)]
)
def test_durations(given, seconds):
    assert keep_alive({"keep_alive": given}) == seconds


@pytest.mark.slow
def test_both_clients_use_a_chat_model_and_an_embedder_on_one_port(folder, tmp_path, monkeypatch):
    pytest.importorskip("bee_router")
    for name in ("HOME", "OLLAMA_MODELS", "BEE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with Engine.load(folder / "embed.gguf", backend="cpu", threads=1) as engine:
        expected = engine.embed(["one", "two"])
    with serving("--models-dir", folder) as url, ollama.Client(url, trust_env=False) as client:
        other = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        assert [each.model for each in client.list().models] == ["chat", "embed"]
        assert (client.show("embed").capabilities, client.ps().models) == (["embedding"], [])
        np.testing.assert_allclose(
            client.embed("embed", ["one", "two"]).embeddings, expected, atol=1e-6
        )
        [vector] = other.embeddings.create(model="embed", input="two").data
        np.testing.assert_allclose(vector.embedding, expected[1], atol=1e-6)
        reply = other.chat.completions.create(
            model="chat", messages=HI, temperature=0, max_tokens=6
        )
        assert (
            client.chat("chat", HI, options=GREEDY).message.content
            == reply.choices[0].message.content
        )
        assert len(client.ps().models) == 2

        assert client.generate("chat", keep_alive=0).done_reason == "unload"
        assert [each.model for each in client.ps().models] == ["embed"]
        client.embeddings("embed", "one", keep_alive="10ms")
        deadline = time.monotonic() + 60
        while client.ps().models:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert client.pull("chat").status == "success"
        for call, named in ((client.pull, "OWNER/NAME"), (client.delete, "not found")):
            with pytest.raises(ollama.ResponseError, match=named):
                call("llama3")
        with pytest.raises(ollama.ResponseError, match="only reads"):
            client.delete("chat")
