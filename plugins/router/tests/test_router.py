"""A real router with real children, each serving a tiny model."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from bee_router.catalog import scan

from bee_core import ConfigError, Engine
from bee_core.cli.arguments import Arguments
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import write_tiny_model

ENGINE = ("--backend", "cpu", "-t", "1", "--temp", "0", "-c", "512", "--spec-type", "none")
NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(NAMES):
        write_tiny_model(folder / f"{name}.gguf", width=64, seed=seed)
    (folder / "broken.gguf").write_bytes((folder / "a.gguf").read_bytes()[:-99])
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """What each model says when loaded in this process."""
    texts = {}
    for name in NAMES:
        with Engine.load(folder / f"{name}.gguf", backend="cpu", threads=1) as engine:
            texts[name] = engine.generate("Hi", temperature=0, max_tokens=8).tokens
    assert len({tuple(each) for each in texts.values()}) == len(NAMES)
    return {name: list(tokens) for name, tokens in texts.items()}


class Client(httpx.Client):
    def say(self, model, **params):
        body = {"model": model, "prompt": "Hi", "n_predict": 8, "return_tokens": True}
        reply = self.post("/completion", json=body, params=params)
        return reply.json()["tokens"] if reply.is_success else reply.json()["error"]

    def models(self):
        return {each["id"]: each for each in self.get("/v1/models").json()["data"]}

    def loaded(self):
        return {name for name, each in self.models().items() if each["status"]["value"] == "loaded"}

    def child(self, name):
        return next(each for each in self.process.children() if name in each.cmdline())


@contextlib.contextmanager
def serving(home, *flags, **client):
    log = home / "log"
    stores = {"HOME": home, "HF_HUB_CACHE": home, "OLLAMA_MODELS": home, "BEE_CACHE": home}
    words = [sys.executable, "-m", "bee_core", "serve", "--port", "0", *ENGINE, *map(str, flags)]
    with log.open("w") as sink:
        process = psutil.Popen(words, env=os.environ | stores, stderr=sink)
    try:
        url = until(lambda: re.search(r"^Listening on (\S+)", log.read_text(), re.M))[1]
        with Client(base_url=url, timeout=120, trust_env=False, **client) as connected:
            connected.process = process
            yield connected
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            children = process.children()
            process.terminate()
            assert process.wait(60) == 0
            assert not any(child.is_running() for child in children)
        assert "Traceback" not in log.read_text()


def until(condition):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def test_models_load_on_demand_and_a_crash_takes_no_other(folder, expected, tmp_path):
    flags = ("--models-dir", folder, "--models-max", 2, "--api-key", "k", "--api-prefix", "/x")
    with serving(tmp_path, *flags, headers={"x-api-key": "k"}) as client:
        assert client.get("/props").json()["role"] == "router"
        assert (set(client.models()), client.loaded()) == ({*NAMES, "broken"}, set())
        for path in ("/completion", "/models/load", "/models"):
            assert client.post(path, json={}, headers={"x-api-key": "j"}).status_code == 401
        assert [client.say(name)["code"] for name in (None, "d", ["a"])] == [400] * 3
        assert client.say("a", autoload=False)["code"] == 400
        assert client.post("/models/load", json={"model": "d"}).status_code == 404
        assert client.post("/models/unload", json={"model": "a"}).status_code == 400
        assert client.delete("/models", params={"model": "a"}).status_code == 400

        assert [client.say(name) for name in "aba"] == [expected[name] for name in "aba"]
        assert "truncated" in client.say("broken")["message"]
        assert client.loaded() == {"a", "b"}  # Nothing left for a model that cannot load.
        assert client.say("c") == expected["c"]
        assert client.loaded() == {"a", "c"}
        assert client.get("/props", params={"model": "c"}).json()["model_alias"] == "c"

        survivor = client.child("a")
        body = {"model": "c", "prompt": "Hi", "stream": True, "ignore_eos": True, "n": 16}
        with client.stream("POST", "/v1/completions", json=body | {"max_tokens": 500}) as reply:
            client.child("c").kill()
            last = [line for line in reply.iter_lines() if line][-1]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == 500
        status = until(lambda: (s := client.models()["c"]["status"]).get("failed") and s)
        assert (status["value"], status["exit_code"]) == ("unloaded", -signal.SIGKILL)
        assert (client.say("a"), client.child("a")) == (expected["a"], survivor)

        assert client.post("/models/unload", json={"model": "a"}).json() == {"success": True}
        assert client.process.children() == []


@pytest.mark.slow
def test_switching_among_three_models_with_room_for_two(folder, expected, tmp_path):
    plan = [sys.executable, "-m", "bee_core", "plan", "--serve", "--json", *ENGINE, "-cram", "0"]
    each = json.loads(subprocess.check_output([*plan, folder / "a.gguf"]))["needs"]["host"]
    limit = int(2.5 * each) >> 20
    flags = ("--models-dir", folder, "-cram", 0, "--max-memory", f"{limit}M")
    with serving(tmp_path, *flags) as client:

        def ask(number):
            name = NAMES[(number // 12 + number % 2) % 3]
            assert client.say(name) == expected[name]
            used = 0
            for child in client.process.children():
                with contextlib.suppress(psutil.Error):
                    used += child.memory_full_info().uss * ("serve" in child.cmdline())
            return len(client.loaded()), used

        with ThreadPoolExecutor(6) as threads:
            counts, used = zip(*threads.map(ask, range(200)), strict=True)
        assert max(counts) == 2
        assert max(used) <= limit << 20


@pytest.mark.slow
def test_one_model_sleeps_and_only_work_wakes_it(folder, expected, tmp_path):
    with serving(tmp_path, "-m", folder / "a.gguf", "--sleep-idle-seconds", 0.5) as client:
        until(lambda: client.get("/props").json()["is_sleeping"])
        until(lambda: not client.process.children())
        assert client.get("/health").is_success
        assert set(client.models()) == {"a.gguf"}
        assert client.process.children() == []
        assert client.say("any name") == expected["a"]


@pytest.mark.slow
def test_presets_start_a_model_which_ends_with_a_killed_router(folder, expected, tmp_path):
    preset = tmp_path / "models.ini"
    preset.write_text(f"[mine]\nmodel = {folder}/b.gguf\nalias = too\nload-on-startup = 1\nnp = 3")
    with serving(tmp_path, "--models-preset", preset) as client:
        until(lambda: client.loaded() == {"mine"})
        assert client.say("too") == expected["b"]
        assert client.get("/props?model=mine").json()["total_slots"] == 3
        child = client.child("mine")
        client.process.kill()
        client.process.wait()
        until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_a_library_model_is_announced_as_it_sleeps_and_can_be_deleted(folder, expected, tmp_path):
    pytest.importorskip("bee_library")
    (stored := tmp_path / "models/o--r/r-F16.gguf").parent.mkdir(parents=True)
    stored.write_bytes((folder / "a.gguf").read_bytes())
    with serving(tmp_path) as client:
        with client.stream("GET", "/models/sse") as reply:
            assert client.say("o/r", keep_alive=0) == expected["a"]
            events = (json.loads(line[6:]) for line in reply.iter_lines() if line[:5] == "data:")
            states = [next(events)["data"]["status"] for _ in range(3)]
        assert states == ["loading", "loaded", "sleeping"]
        assert client.get("/props?model=o/r").json()["is_sleeping"]
        assert client.delete("/models?model=o/r:F16").json() == {"success": True}
        assert (client.models(), stored.exists()) == ({}, False)


def test_a_preset_can_hide_the_model_that_it_uses(folder, expected, tmp_path):
    pytest.importorskip("bee_library")
    for name in ("a", "b"):
        (stored := tmp_path / f"models/o--{name}/m-F16.gguf").parent.mkdir(parents=True)
        stored.write_bytes((folder / f"{name}.gguf").read_bytes())
    preset = tmp_path / "models.ini"
    preset.write_text("[*]\ndedup-cache-models = 1\n[mine]\nhf = o/a")
    with serving(tmp_path, "--models-preset", preset) as client:
        assert set(client.models()) == {"mine", "o/b:F16"}
        assert client.say("o/a:F16") == expected["a"]
        preset.write_text("[mine]\nhf = o/a")
        assert set(client.models()) == {"mine", "o/a:F16", "o/b:F16"}


def settings_by_model(*words, **environment):
    registry = Registry.discover()

    def parse(words, environment):
        return Arguments(registry, registry.commands["serve"]).parse(words, environment)

    entries = scan(parse(list(map(str, words)), environment), ())
    return {entry.name: parse(entry.words, {}) for entry in entries}


def test_the_command_line_beats_a_section_which_beats_the_rest(folder, tmp_path):
    lines = (
        "version = 1\n[*]\nc = 100 ; for all\ntop-k = 1\nfa = on\njinja = true\n"
        "[a]\nLLAMA_ARG_CTX_SIZE = 200\ntemp = 0.2\nmmap = false\nstop = 50%\n[o/r:Q8_0]\n"
    )
    (preset := tmp_path / "models.ini").write_text(lines.replace("\n", "\r\n"), "utf-8-sig")
    flags = ("--models-dir", folder, "--models-preset", preset, "--temp", 0.3, "--api-key", "k")
    models = settings_by_model(*flags, LLAMA_ARG_TOP_K="2", LLAMA_ARG_TOP_P="0.5")
    names = ("ctx_size", "temperature", "top_k", "top_p", "mmap", "stop", "api_key", "alias")
    assert [models["a"][name] for name in names] == [200, 0.3, 1, 0.5, False, ("50%",), (), "a"]
    assert (models["b"]["ctx_size"], models["o/r:Q8_0"]["hf_repo"]) == (100, "o/r:Q8_0")


@pytest.mark.parametrize(
    ("text", "named"),
    [("[a]\nnonsense", "Line 2"), ("[a]\nport = 1", "--port"), ("stop-timeout = x", "a number")],
)
def test_a_bad_preset_is_named(tmp_path, text, named):
    (tmp_path / "models.ini").write_text(text)
    with pytest.raises(ConfigError, match=named):
        settings_by_model("--models-preset", tmp_path / "models.ini")


def test_a_subfolder_is_one_model_with_its_companions(tmp_path):
    (tmp_path / "big").mkdir()
    for name in ("m-00001-of-00002", "m-00002-of-00002", "mmproj-F16", "dflash-m", "../mmproj-x"):
        (tmp_path / "big" / f"{name}.gguf").touch()
    [(name, settings)] = settings_by_model("--models-dir", tmp_path).items()
    files = [settings[each].split("/")[-1] for each in ("model", "mmproj", "spec_draft_model")]
    assert (name, files) == ("big", ["m-00001-of-00002.gguf", "mmproj-F16.gguf", "dflash-m.gguf"])
