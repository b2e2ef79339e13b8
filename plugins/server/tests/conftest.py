"""Real servers on loopback, with a plugin that puts words in a tiny model's mouth."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import anthropic
import attrs
import gguf
import httpx
import numpy as np
import openai
import pytest
from bee_replies.handler import Handler
from bee_server.serve import Server

from bee_core import Engine, hookimpl
from bee_core.cli.arguments import Arguments
from bee_core.contracts.options import Option, real, text
from bee_core.contracts.replies import ChatHandlerType
from bee_core.contracts.steering import GuardType, Intervention
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import CHATML, tiny_file, write_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
TEMPLATES = Path(__file__).parent / "templates"


class Script:
    """The request field `script` is the reply, and `pause` the seconds that each token takes."""

    def __init__(self, context):
        self.pause = context.settings["pause"]
        self.words = context.settings["script"]
        self.vocabulary = context.vocabulary

    def review(self, token):
        if self.words == "raise":
            raise ZeroDivisionError("a plugin's own fault")
        if self.words is None:
            return None
        tokens = self.vocabulary.encode(self.words, add_special=False)
        return Intervention(force=(*tokens, self.vocabulary.eos))

    def advance(self, token, forced):
        if self.pause:
            time.sleep(self.pause)

    def report(self):
        return {}


class Preference:
    """The request field `prefer` is the reply as far as the grammar's mask allows it.

    A forced token would go round the mask, and hide a grammar that changes what the model meant.
    """

    active = True

    def __init__(self, grammar):
        self.grammar = grammar
        self.tokens = []

    def mask(self):
        allowed = self.grammar.mask() if self.grammar else None
        if not self.tokens:
            return allowed
        word, bit = divmod(self.tokens[0], 32)
        if allowed is not None and not (word < len(allowed) and allowed[word] >> bit & 1):
            return allowed
        return np.array([0] * word + [1 << bit], np.uint32)

    def restrict(self, logits):
        if (bits := self.mask()) is not None:
            allowed = np.unpackbits(bits.view(np.uint8), count=len(logits), bitorder="little")
            logits[allowed == 0] = -np.inf

    def allows(self, tokens):
        return self.grammar.allows(tokens) if self.grammar else len(tokens)

    def advance(self, token):
        if self.tokens[:1] == [token]:
            del self.tokens[0]
        if self.grammar:
            self.grammar.advance(token)


class PreferringHandler(Handler):
    def steer(self, options, reply, is_chat):
        steering = super().steer(options, reply, is_chat)
        reply.preference = Preference(steering.constraint)
        return attrs.evolve(steering, constraint=reply.preference)


def state_preference(context):
    if (words := context.settings["prefer"]) is not None:
        tokens = context.vocabulary.encode(words, add_special=False)
        context.thinking.preference.tokens = [*tokens, context.vocabulary.eos]


class Puppet:
    @hookimpl
    def bee_chat_handlers(self):
        return [ChatHandlerType("preferring", PreferringHandler)]

    @hookimpl
    def bee_options(self):
        return [
            Option(("--script",), text, None, "", per_request=True),
            Option(("--prefer",), text, None, "", per_request=True),
            Option(("--pause",), real(0), 0, "", per_request=True),
        ]

    @hookimpl
    def bee_guards(self):
        return [GuardType("script", "", Script), GuardType("prefer", "", state_preference)]


class Client(httpx.Client):
    def __init__(self, url, server=None):
        super().__init__(base_url=url, timeout=120, trust_env=False, verify=False)
        self.url, self.server = url, server

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    @property
    def engine(self):
        return self.server.app.service.engine

    def ask(self, path, **body):
        reply = self.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return self.events(reply) if body.get("stream") else reply.json()

    def chat(self, words="Hi", **body):
        body = {"messages": [{"role": "user", "content": words}], "max_tokens": 400, **body}
        return self.ask("/v1/chat/completions", **body)

    def refusal(self, path, status=400, **body):
        reply = self.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]["message"]

    @staticmethod
    def events(reply):
        lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    @staticmethod
    def wait_until(condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.005)


@contextlib.contextmanager
def serving(*flags, plugins=(), wait=True):
    registry = Registry.discover([Puppet(), *plugins])
    words = ["--port", "0", "--backend", "cpu", "-t", "1", *map(str, flags)]
    server = Server(Arguments(registry, registry.commands["serve"]).parse(words, {}), registry)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        with Client(server.url, server) as client:
            while wait and not server.ready.wait(0.05):
                assert thread.is_alive(), "the server failed to start"
            yield client
    finally:
        server.drain()
        thread.join(20)


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    """A tiny model with the template of that name in templates/, or else ChatML."""

    @functools.cache
    def write(template="", architecture="qwen3"):
        file = TEMPLATES / f"{template}.jinja"
        path = tmp_path_factory.mktemp("model") / "tiny.gguf"
        source = file.read_text() if template else CHATML
        return write_tiny_model(path, architecture, chat_template=source, width=64, heads=2)

    return write


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """An engine with a template, by its name in templates/ or its source, and control tokens."""

    @functools.cache
    def load(template, controls=(), **options):
        source = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
        plain = tiny_file().metadata
        tokens = list(dict.fromkeys([*plain["tokenizer.ggml.tokens"], *controls]))
        kinds = np.resize(plain["tokenizer.ggml.token_type"], len(tokens))
        kinds[[tokens.index(control) for control in controls]] = gguf.TokenType.CONTROL
        path = write_tiny_model(
            tmp_path_factory.mktemp("model") / "tiny.gguf", chat_template=source, layers=1,
            width=32, heads=1, kv_heads=1, head_dim=32, context=8192, vocabulary=len(tokens),
            metadata={"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds},
        )  # fmt: skip
        options = {"backend": "cpu", "threads": 1} | options
        return stack.enter_context(Engine.load(path, plugins=[Puppet()], **options))

    with contextlib.ExitStack() as stack:
        yield load


@pytest.fixture
def start(tiny_path):
    """Start a server for this test alone."""
    with contextlib.ExitStack() as stack:

        def start(*flags, model=None, **options):
            return stack.enter_context(serving("-m", model or tiny_path(), *flags, **options))

        yield start


@pytest.fixture(scope="module")
def shared_server():
    """Start a server that a module's tests share."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *flags: stack.enter_context(serving(*flags)))


@pytest.fixture(scope="module")
def with_template(shared_server, tiny_path):
    return lambda template: shared_server("-m", tiny_path(template), "--metrics")


@pytest.fixture
def client(with_template):
    return with_template("json")


@pytest.fixture(scope="module")
def smol(shared_server):
    pytest.importorskip("bee_spec_copyspec")
    return shared_server("-hf", SMOL, "-c", 2048, "--spec-type", "copyspec", "--metrics")


@pytest.fixture
def launch():
    """Run `bee serve` as a user does. Returns the process, a client, and the log so far."""
    with contextlib.ExitStack() as stack:

        def launch(*flags, environment=None):
            words = [sys.executable, "-m", "bee_core", "serve", *map(str, flags)]
            process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            log = ""
            while not (found := re.search(r"Listening on (\S+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            return process, stack.enter_context(Client(found[1])), log

        yield launch
