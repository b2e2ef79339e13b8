"""Keys, other sites' pages, and the limits on a request."""

import json
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bee_core import ConfigError

CHAT = "/v1/chat/completions"
ASK = {"prompt": "a", "n_predict": 1}


def test_a_key_is_needed_for_all_but_health_models_and_the_page(start, tmp_path):
    (tmp_path / "keys").write_text("third\r\n\n")
    client = start("--api-key", "first,second", "--api-key-file", tmp_path / "keys", "--metrics")
    for path in ("/health", "/v1/health", "/models", "/v1/models", "/"):
        assert client.get(path).status_code == 200
    for path in ("/props", "/slots", "/metrics"):
        assert client.get(path).status_code == 401
    for headers, status in (
        ({}, 401),
        ({"Authorization": "Bearer firs"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
        ({"Authorization": "Bearer first"}, 200),
        ({"X-Api-Key": "second"}, 200),
        ({"Authorization": "bearer third", "Host": "bee.example"}, 200),
    ):
        for path in ("/completion", "/tokenize"):
            assert client.post(path, json=ASK, headers=headers).status_code == status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_people_save_it(start, tmp_path, encoding):
    text = "first \r\n  \r\n# for the team\r\n\tsecond # Ann\r\nthi#rd"
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    client = start("--api-key-file", tmp_path / "keys")
    words = ["first", "second", "thi#rd", "#", "for", "# for the team", "Ann", "thi"]
    replies = [client.get("/props", headers={"X-Api-Key": word}) for word in words]
    assert [reply.status_code for reply in replies] == [200] * 3 + [401] * 5


def test_an_empty_key_does_not_open_the_server(start, tmp_path):
    (tmp_path / "keys").write_text("# none yet\n")
    for flags in (("--api-key", ""), ("--api-key-file", tmp_path / "keys")):
        with pytest.raises(ConfigError, match="empty"):
            start(*flags)


def test_it_listens_on_loopback_and_refuses_other_sites(client):
    assert client.base_url.host == "127.0.0.1"
    for headers, status in (
        ({"Origin": client.url}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "host.docker.internal"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),  # DNS rebinding.
    ):
        reply = client.post("/completion", content=json.dumps(ASK), headers=headers)
        assert reply.status_code == status, headers
        assert "access-control-allow-origin" not in reply.headers


def test_an_allowed_site_may_call(start):
    site = "https://app.example"
    client = start("--cors-origins", site, "--api-key", "k")
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    assert client.options(CHAT, headers={"Origin": site, **asking}).status_code == 200
    reply = client.post("/completion", json=ASK, headers={"Origin": site, "X-Api-Key": "k"})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, site)
    assert client.options(CHAT, headers={"Origin": site + ".org", **asking}).status_code == 403


def test_https(start, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    client = start("--ssl-key-file", key, "--ssl-cert-file", certificate)
    assert (client.base_url.scheme, client.get("/health").status_code) == ("https", 200)
    with pytest.raises(ConfigError, match="--ssl-cert-file"):
        start("--ssl-cert-file", key)


def test_a_prefix_and_what_is_switched_off(start):
    client = start("--api-prefix", "/bee/", "--no-slots", "-a", "one,two")
    assert client.url.endswith("/bee")
    assert client.ask("/completion", **ASK)["model"] == "one"
    assert "<title>" in client.get(client.url, follow_redirects=True).text
    assert client.get(client.url.removesuffix("/bee") + "/health").status_code == 404
    assert [client.get(path).status_code for path in ("/slots", "/metrics")] == [501, 501]
    assert start("--no-webui").get("/").status_code == 404


def test_routes_that_bee_lacks(client):
    for path in (
        "/v1/rerank",
        "/props",
        "/slots/0?action=save",
        "/models/load",
    ):
        assert "does not support" in client.refusal(path, 501)
    assert client.get("/lora-adapters").status_code == 501
    assert client.refusal("/v1/nope", 404)


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ 'a' * 10**10 }}"])
def test_the_template_is_sandboxed_on_every_route(start, source):
    client = start(
        "--chat-template", "{% if messages[-1].content == 'Go' %}" + source + "{% endif %}a"
    )
    routes = (CHAT, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/apply-template")
    for path in routes:
        go, stay = ([{"role": "user", "content": word}] for word in ("Go", "Stay"))
        assert "chat template" in client.refusal(path, messages=go, input=go)
        assert client.ask(path, messages=stay, input=stay, max_tokens=1)


def test_body_size_and_nesting(start):
    client = start("--max-body-mib", 1)
    large = b" " * 2**20 + b"{}"
    assert client.post("/tokenize", content=large).status_code == 413
    assert client.post("/tokenize", content=iter([large])).status_code == 413  # Without a length.
    for depth, status in ((63, 200), (64, 400), (100_000, 400)):
        body = b'{"a":' + b"[" * depth + b"]" * depth + b"}"
        assert client.post("/tokenize", content=body).status_code == status
    for body in (b"", b"[]", b'{"a": NaN}', b'{"a": 1e999}', b'{"a": %b}' % (b"9" * 5000)):
        assert client.post("/tokenize", content=body).status_code == 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_body_from_a_file_in_any_unicode(client, encoding):
    body = '{\r\n"prompt": "a", "json_schema": {"const": "é\\ud83d"}\r\n}\r\n'.encode(encoding)
    assert json.loads(client.post("/completion", content=body).json()["content"]) == "é\ufffd"


def test_half_a_character_is_replaced(client):
    reply = client.post("/tokenize", content=rb'{"content": "\ud83d\udc1d\ud83d"}')
    assert client.ask("/detokenize", **reply.json())["content"] == "🐝\ufffd"


@pytest.mark.parametrize(
    "field",
    [
        {"adaptive_target": 0.5},
        {"n": 99},
        {"stop": ["x" * 2000]},
        {"temperature": "warm"},
        {"logit_bias": [[99999, 1]]},
        {"n_probs": -1},
        {"stream": "yes"},
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(client, field):
    assert next(iter(field)) in client.refusal("/completion", **ASK | field)


SCHEMA = {"properties": {"a": {"type": "string", "enum": ["x"]}, "b": {"anyOf": [{"$ref": "#"}]}}}
FUNCTION = {"name": "f", "parameters": SCHEMA | {"required": ["a"]}, "strict": False}
TEXT = {"type": "text", "text": "a"}
COMMON = {
    "max_tokens": 2, "stream": False, "stop": ["x"], "seed": 1, "n": 2, "logit_bias": [[1, 1]],
    "top_k": 4, "speculative": {"tree_budget": 1, "n_max": 1}, "chat_template_kwargs": {"a": 1},
    "reasoning": {"effort": "low"}, "reasoning_loop_window": 2048, "dry_multiplier": 1,
    "dry_sequence_breakers": ["a"], "repeat_penalty": 2, "repeat_last_n": 4, "temperature": 1,
}  # fmt: skip
VALID = {
    CHAT: {
        "messages": [
            {"role": "system", "content": [TEXT]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "content": "a", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [TEXT]}, TEXT]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/v1/responses": {
        "instructions": "a",
        "input": [
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "output": [{"type": "input_text", "text": "a"}]},
        ],
        "tools": [FUNCTION], "text": {"format": {"type": "text"}},
    },
    "/v1/completions": {"prompt": ["a", [1, "b"]], "logprobs": 1, "json_schema": SCHEMA},
    "/completion": {"prompt": [1, 2], "grammar": 'root ::= "a"+', "response_fields": ["a/b"]},
    "/tokenize": {"content": "a", "with_pieces": True},
    "/detokenize": {"tokens": [1]},
}  # fmt: skip
ODD = st.sampled_from([
    None, True, 0, -1, 2**31, 2**63 - 1, 2**64, 1e308, 1e-320,
    "", "a", "\x00\n\"", "\ud800", "#", "system", "assistant",
    [], [None], [[]], [{}], [2**70], ["a", 1], {}, {"type": "image"}, {"a": {}},
])  # fmt: skip


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else items:
        yield (*path, key)
        yield from places(item, (*path, key))


@pytest.mark.parametrize("path", VALID)
def test_the_bodies_that_are_damaged_below_are_valid(with_template, path):
    assert with_template("xml").ask(path, **COMMON, **VALID[path])


@settings(
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
@given(path=st.sampled_from(list(VALID)), data=st.data())
def test_no_damage_to_a_body_causes_a_500(with_template, path, data):
    body = json.loads(json.dumps(COMMON | VALID[path] | {"stream": data.draw(st.booleans())}))
    *route, last = data.draw(st.sampled_from(list(places(body))))
    holder = body
    for key in route:
        holder = holder[key]
    holder[last] = data.draw(ODD)
    reply = with_template("xml").post(path, content=json.dumps(body | {"n_predict": 2}))
    assert reply.status_code in (200, 400), reply.text
    assert "server_error" not in reply.text


@pytest.mark.parametrize("prefix", ["", "/bee"])
def test_another_site_may_link_to_the_page_and_load_nothing(start, prefix):
    site = "https://app.example"
    client = start("--api-prefix", prefix, "--cors-origins", site)

    def status(path, whence, mode, **headers):
        headers |= {"Sec-Fetch-Site": whence, "Sec-Fetch-Mode": mode}
        return client.get(path, headers=headers).status_code

    assert status("/", "cross-site", "navigate") == 200
    assert status("/props", "cross-site", "navigate") == 403
    assert status("/props", "cross-site", "no-cors") == 403
    assert status("/props", "cross-site", "cors", Origin=site) == 200
    assert status("/props", "none", "navigate") == 200
    assert status("/props", "same-origin", "cors") == 200
