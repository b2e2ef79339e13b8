"""`bee serve` as a program: BeeLlama's flags, its variables, and signals."""

import os
import re
import shlex
import signal
import socket

import httpx
import pytest

from bee_core import ConfigError
from bee_core.cli.arguments import Arguments
from bee_core.cli.llama_flags import FOREIGN
from bee_core.cli.terminal import OPTIONS
from bee_core.plugins.registry import Registry

VISION_FLAGS = {"-mm", "--mmproj", "--no-mmproj", "--no-mmproj-offload"}
VISION_FLAGS |= {"--image-min-tokens", "--image-max-tokens"}


@pytest.fixture(scope="module")
def registry():
    for plugin in (
        "kvquant_turbo",
        "spec_dflash",
        "spec_ddtree",
        "control_adaptive",
        "guard_reasoning",
    ):
        pytest.importorskip(f"bee_{plugin}")
    return Registry.discover()


@pytest.fixture(scope="module")
def flag_page(shared):
    return (shared / "reference" / "flags.md").read_text()


def parse(registry, line, **environment):
    arguments = Arguments(registry, registry.commands["serve"])
    return arguments.parse(shlex.split(line), environment), arguments.notices


def expand(word):
    if not (braces := re.search(r"\{([^{}]*)\}", word)):
        return [word]
    return [w for each in braces[1].split(",") for w in expand(word.replace(braces[0], each, 1))]


def documented_flags(page):
    quoted = re.findall(r"`(--?[a-z][\w{},()-]*)", page.partition("## Request fields")[0])
    flags = {flag for word in quoted for flag in expand(word.replace("(s)", "{,s}"))}
    controllers, _, guard = page.partition("| Suffix |")[2].partition("Loop guard")
    for prefix, text in (
        ("--spec-dm-", controllers),
        ("--reasoning-loop-", guard.partition("Valid")[0]),
    ):
        flags.remove(prefix)
        words = set(re.findall("`([a-z][a-z-]+)`", text))
        flags |= {
            prefix + word for word in words - {"profit", "fringe", "force-close", "off", "stop"}
        }
    return flags - {"--no-"}


def known_flags(registry):
    options = [*registry.options.values(), *registry.commands["serve"].options, *OPTIONS]
    return {flag for option in options for flag in (*option.flags, *option.negations)}


def test_every_documented_flag_works_or_is_reported_or_refused(registry, flag_page):
    flags = documented_flags(flag_page)
    assert len(flags) > 200
    if not registry.media:
        flags -= VISION_FLAGS
    for flag in sorted(flags - known_flags(registry)):
        assert flag in FOREIGN
        try:
            _, notices = parse(registry, " ".join([flag, *["7"] * FOREIGN[flag].values]))
        except ConfigError as refusal:
            notices = [str(refusal)]
        (notice,) = notices
        assert notice.startswith(flag)
        assert FOREIGN[flag].reason in notice


def test_the_quickstart_lines_are_accepted(registry, flag_page):
    if not registry.media:
        pytest.skip("--mmproj comes with the vision plugin")
    table, _, variants = flag_page.partition("**Precision**")[2].partition("**Speed / VRAM:**")
    precision = " ".join(re.findall("`(-[^`]+)`", table))
    settings, notices = parse(registry, precision)
    assert (settings["port"], settings["cache_type_v"]) == (8082, "turbo3_tcq")
    assert settings["chat_template_kwargs"] == {"preserve_thinking": True}
    idle = {"--kv-unified", "--no-host", "--flash-attn", "--log-prefix", "--jinja"}
    assert {notice.split()[0] for notice in notices} == idle
    changes = re.findall("`(-[^`]+)`", variants.partition(" `--no-host` concerns")[0])
    settings, _ = parse(registry, " ".join([precision, *changes]))
    assert (settings["cache_type_v"], settings["spec_dm_adaptive"]) == ("turbo2_tcq", False)


def test_variables_are_read_and_flags_win(registry):
    values = {"MODEL": "m", "CTX_SIZE": "9", "N_GPU_LAYERS": "3", "N_PARALLEL": "2", "PORT": "1"}
    values |= {"CACHE_TYPE_K": "turbo3", "SPEC_TYPE": "dflash", "FLASH_ATTN": "on"}
    values |= {"REASONING_LOOP_GUARD": "stop", "ENDPOINT_METRICS": "1", "NO_WEBUI": "1"}
    environment = {f"LLAMA_ARG_{name}": value for name, value in values.items()}
    settings, notices = parse(registry, "--port 2", LLAMA_API_KEY="k", **environment)
    assert dict(settings).items() >= {
        "model": "m", "ctx_size": 9, "gpu_layers": 3, "parallel": 2, "port": 2, "api_key": ("k",),
        "cache_type_k": "turbo3", "spec_type": ("dflash",), "reasoning_loop_guard": "stop",
        "metrics": True, "webui": False,
    }.items()  # fmt: skip
    assert [notice.split()[0] for notice in notices] == ["LLAMA_ARG_FLASH_ATTN"]


def test_dflash_with_turbo3_serves(registry, shared, launch):
    model, drafter = shared / "fixtures/qwen3.gguf", shared / "fixtures/dflash-qwen3/bee.gguf"
    flags = (
        "--spec-dflash-cross-ctx 1024 --cache-type-k turbo3 --cache-type-v turbo3 -c 16384 --mmap"
    )
    _, client, log = launch(
        "-m", model, "--spec-type", "dflash", "--model-draft", drafter, *flags.split(), "--port", 0,
        "--jinja", "--jinja",
    )  # fmt: skip
    assert log.count("--jinja has no effect") == 1
    assert client.chat(max_tokens=40, ignore_eos=True)["timings"]["draft_n"] > 0


def test_sigterm_finishes_the_reply_in_hand(launch, tiny_path):
    environment = os.environ | {"LLAMA_ARG_MODEL": str(tiny_path()), "LLAMA_ARG_PORT": "0"}
    process, client, _ = launch("-t", 1, environment=environment)
    body = {"prompt": "a", "n_predict": 2000, "stream": True, "reasoning_loop_guard": "off"}
    with client.stream("POST", "/completion", json=body) as reply:
        process.send_signal(signal.SIGTERM)
        reply.read()
    assert client.events(reply)[-1]["tokens_predicted"] == 2000
    assert process.wait(20) == 0
    log = process.stderr.read()
    assert log.index("Finishing") < log.index("wrote 2000")
    assert "Traceback" not in log
    with pytest.raises(httpx.TransportError):
        client.get("/health")


def test_a_port_in_use_is_refused_before_the_model_is_opened(start):
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(ConfigError, match="--port"),
    ):
        start("--port", other.getsockname()[1], model="absent.gguf")
