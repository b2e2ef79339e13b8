"""What coding clients send, and what a new turn costs."""

import base64
import http.server
import threading

import pytest
from bee_server.images import Images

from bee_core import RequestError
from bee_core.planning import host_memory
from bee_core.testing.tiny_models import write_tiny_model

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def rendered(client, *messages, **fields):
    return client.ask("/apply-template", messages=messages, **fields)["prompt"]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_five_turns_each_read_only_the_last_exchange(start, tiny_path, architecture):
    """The template drops earlier thinking, and the billing line changes every time."""
    client = start("-np", 2, model=tiny_path("xml", architecture))
    messages, earlier = [], 0
    for turn in range(5):
        billing = (
            f"x-anthropic-billing-header: cc_version=2.1.{turn}; cc_entrypoint=cli; cch=a{turn};"
        )
        system = [{"type": "text", "text": text} for text in (billing, "Be brief. " * 20)]
        messages.append(say("user", f"Question {turn}. " * 10))
        fields = {"system": system, "messages": messages, "max_tokens": 24, "seed": turn}
        fields["thinking"] = {"type": "enabled", "budget_tokens": 8}
        warm = client.ask("/v1/messages", **fields)
        cold = client.ask("/v1/messages", **fields, cache_prompt=False)
        assert warm["content"] == cold["content"]
        assert [block["type"] for block in warm["content"]] == ["thinking", "text"]
        usage, total = warm["usage"], cold["usage"]["input_tokens"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == total
        assert usage["input_tokens"] == warm["timings"]["prompt_n"]
        assert usage["cache_read_input_tokens"] >= earlier - len("\n.assistant\n.\n")
        messages.append(say("assistant", warm["content"]))
        earlier = total


@pytest.mark.parametrize(("template", "late_role"), [("json", "system"), ("xml", "user")])
def test_late_and_repeated_system_messages_and_the_developer_role(
    with_template, template, late_role
):
    opening = [say("system", "One"), say("developer", [{"type": "text", "text": "Two"}])]
    text = rendered(with_template(template), *opening, say("user", "Hi"), say("developer", "Three"))
    assert text.startswith(
        "<|im_start|>system\nOne\n\nTwo<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        f"<|im_start|>{late_role}\nThree<|im_end|>\n"
    )


def test_a_template_without_a_system_role_still_hears_it(start):
    template = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    text = rendered(start("--chat-template", template), say("system", "One"), say("user", "Hi"))
    assert text == "[One\n\nHi]"


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("json", '<tool_call>\n{"name": "look", "arguments": {"at": 2}}'),
        ("xml", "<function=look>\n<parameter=at>\n2\n"),
        ("bare", '{"name": "look", "parameters": {"at": 2}}'),
        ("", '<tool_call>\n{"name": "look", "arguments": {"at": 2}}'),
    ],
)
def test_earlier_calls_are_shown_in_the_models_form(with_template, template, call):
    arguments = ['{"at": 1}', '{"at": 2}', '{"cut off']
    calls = [{"id": "c", "function": {"name": "look", "arguments": each}} for each in arguments]
    turns = [say("user", "Hi"), say("assistant", None, tool_calls=calls), say("tool", "A bee")]
    text = rendered(with_template(template), *turns, tools=TOOLS)
    assert call in text
    assert "A bee" in text
    assert '"name": "look", "description"' in text


def test_a_last_message_by_the_assistant_is_continued(with_template):
    client, messages = with_template("xml"), [say("user", "Hi"), say("assistant", "It is")]
    text = rendered(client, *messages)
    assert text.endswith("assistant\n<think>\n\n</think>\n\nIt is")
    reply = client.chat(messages=messages, max_tokens=8, seed=1)
    same = client.ask("/completion", prompt=text, n_predict=8, seed=1)
    assert reply["choices"][0]["message"]["content"] == same["content"]


def test_a_prompt_one_token_too_long_is_refused_with_both_counts(start):
    client = start("-c", 256)
    assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == 256
    for size in (257, 256):
        for stream in (False, True):
            reply = client.post("/completion", json={"prompt": [65] * size, "stream": stream})
            error = reply.json()["error"]
            assert (reply.status_code, error["type"]) == (400, "exceed_context_size_error")
            assert (error["n_prompt_tokens"], error["n_ctx"]) == (size, 256)
    assert "many times over" in client.refusal(CHAT, messages=[say("user", "word " * 300_000)])
    full = client.ask("/completion", prompt=[65] * 250)
    assert (full["tokens_predicted"], full["truncated"], full["stop_type"]) == (6, True, "limit")


def test_the_advertised_context_is_the_one_that_fitted(start, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 300 << 20)
    path = write_tiny_model(tmp_path / "long.gguf", context=2**20)
    client = start("-np", 4, model=path)
    (model,) = client.get("/v1/models").json()["data"]
    size = model["meta"]["n_ctx"]
    assert size < model["meta"]["n_ctx_train"] == 2**20
    assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == size
    assert {slot["n_ctx"] for slot in client.get("/slots").json()} == {size}
    assert client.post("/completion", json={"prompt": [65] * size}).json()["error"]["n_ctx"] == size


def images(**settings):
    return Images({"media_path": None, "media_hosts": (), "max_body_mib": 1} | settings)


def test_by_default_an_image_must_be_in_the_request(client, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"pixels")
    data = "data:image/png;base64," + base64.b64encode(b"pixels").decode()
    part = images().part(data)
    assert (part["type"], part["image"]()) == ("image", b"pixels")
    for url, way_out in (
        (data, "--mmproj"),
        ("data:image/png;base64,#", "base64"),
        (str(file), "data: URL"),
        (file.as_uri(), "--media-path"),
        (f"{client.url}/page/icon.svg", "--media-hosts"),
    ):
        part = {"type": "image_url", "image_url": {"url": url}}
        assert way_out in client.refusal(CHAT, messages=[say("user", [part])])
        block = {"type": "image", "source": {"type": "url", "url": url}}
        assert way_out in client.refusal("/v1/messages", messages=[say("user", [block])])
    local = {"type": "image", "image": str(file)}  # The engine's own form, which reads a path.
    assert "type" in client.refusal(CHAT, messages=[say("user", [local])])


def test_an_image_is_seen_alike_in_every_dialect(start, shared):
    pytest.importorskip("bee_vision")
    folder = shared / "fixtures"
    flags = ("--mmproj", folder / "qwen35-mmproj.gguf", "--media-path", folder, "-c", 1024)
    client = start(*flags, "--reasoning", "off", "--temp", 0, model=folder / "qwen35.gguf")
    data = base64.b64encode((folder / "image.png").read_bytes()).decode()

    def chat(*urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return client.chat(parts, max_tokens=6)["choices"][0]["message"]["content"]

    seen = chat(url := f"data:image/png;base64,{data}")
    assert seen == chat("file://image.png") != chat()
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    reply = client.ask("/v1/messages", messages=[say("user", [block])], max_tokens=6)
    assert reply["content"][0]["text"] == seen
    part = {"type": "input_image", "image_url": url}
    reply = client.ask("/v1/responses", input=[say("user", [part])], max_tokens=6)
    assert reply["output"][0]["content"][0]["text"] == seen
    block["source"]["data"] = "AAAA"
    assert "image" in client.refusal("/v1/messages", messages=[say("user", [block])])


def test_a_media_folder_gives_its_own_files_only(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "a b.png").write_bytes(b"pixels")
    (tmp_path / "private").write_bytes(b"secret")
    (folder / "link").symlink_to(tmp_path / "private")
    source = images(media_path=str(folder))
    assert source.part("file://a%20b.png")["image"]() == b"pixels"
    for name in ("../private", "link", str(tmp_path / "private"), "", "a%00"):
        with pytest.raises(RequestError):
            source.part(f"file://{name}")


def test_a_listed_host_is_fetched_from_but_not_followed_elsewhere():
    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/a.png")
            self.end_headers()
            self.wfile.write(b"pixels")

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        source, port = images(media_hosts=("127.0.0.1",)), host.server_port
        assert source.part(f"http://127.0.0.1:{port}/a.png")["image"]() == b"pixels"
        for url in (f"http://127.0.0.1:{port}/moved", f"http://localhost:{port}/a.png"):
            with pytest.raises(RequestError):
                source.part(url)
        host.shutdown()
