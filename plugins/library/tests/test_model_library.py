"""Stores laid out as their programs lay them out, and a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from bee_core import Engine
from bee_core.cli.main import main
from bee_core.contracts.stores import find_model
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import write_tiny_model

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("library") / "m.gguf", width=64).read_bytes()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "bee"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


@pytest.fixture
def bee(capsys):
    def run(*words, status=0):
        assert main(words) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.fixture
def listed(bee):
    return lambda: {each["name"]: each for each in json.loads(bee("models", "list", "--json"))}


@pytest.fixture
def hub(monkeypatch):
    """The files of every repository."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            listing = {"id": "o/r", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            body = files.get(self.path.partition(f"{COMMIT}/")[2]) or json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield files
        server.shutdown()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def put_in_hub_cache(home, name, data):
    folder = home / "hub/models--o--r"
    link = folder / "snapshots" / COMMIT / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(put(folder / "blobs" / hashlib.sha256(data).hexdigest(), data))


def put_in_ollama(home, name, **layers):
    digests = {kind: hashlib.sha256(data).hexdigest() for kind, data in layers.items()}
    for kind, data in layers.items():
        put(home / f"ollama/blobs/sha256-{digests[kind]}", data)
    manifest = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in digests.items()
    ]
    put(home / "ollama/manifests" / name, json.dumps({"layers": manifest}).encode())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def others(home, model):
    put_in_hub_cache(home, "r-Q8_0.gguf", model)
    put_in_ollama(home, "registry.ollama.ai/library/tiny/latest", model=model, template=b"{{}}")
    put(home / ".lmstudio/models/pub/Tiny-GGUF/Tiny.q4_k_m.gguf", model)


@pytest.mark.parametrize("name", ["o/r:Q8_0", "o/r", "tiny", "tiny:latest", "PUB/tiny-gguf:Q4_K_M"])
def test_another_programs_model_runs_in_place_and_is_never_deleted(bee, home, others, name):
    before = contents(home)
    words = ("Hello", "-n", "3", "--temp", "0", "-t", "1", "--backend", "cpu", "--json")
    by_path = bee("run", str(home / ".lmstudio/models/pub/Tiny-GGUF/Tiny.q4_k_m.gguf"), *words)
    assert json.loads(bee("run", name, *words))["tokens"] == json.loads(by_path)["tokens"]
    assert "only reads it" in bee("models", "rm", name, status=2)
    assert contents(home) == before


def test_the_list_gives_each_file_with_its_size_and_source(listed, others, model):
    models = listed()
    sources = {
        "o/r:Q8_0": "huggingface",
        "tiny:latest": "ollama",
        "pub/Tiny-GGUF:Q4_K_M": "lmstudio",
    }
    assert {name: each["source"] for name, each in models.items()} == sources
    for each in models.values():
        assert (each["bytes"], Path(each["path"]).read_bytes()) == (len(model), model)


def test_python_loads_a_name_too(others):
    with Engine.load("tiny", backend="cpu", threads=1) as engine:
        assert Path(engine.settings["model"]).name.startswith("sha256-")


def test_parts_companions_and_damage_are_told_apart(listed, home):
    names = "mmproj-F16 mtp-r-Q8_0 Q6_K/r-Q6_K-00001-of-00002 Q6_K/r-Q6_K-00002-of-00002"
    for name in f"{names} r-Q2_K-00001-of-00002 r-UD-Q4_K_XL a-F16 b-F16 r-Q4_K_M".split():
        put_in_hub_cache(home, f"{name}.gguf", name.encode())
    put_in_ollama(home, "hf.co/o/r/Q8_0", model=b"m", projector=b"p")
    put_in_ollama(home, "registry.ollama.ai/me/tuned/v1", model=b"m", adapter=b"a")
    put_in_ollama(home, "registry.ollama.ai/library/mlx/latest", tensor=b"t")
    put(home / "ollama/manifests/registry.ollama.ai/library/broken/latest", b"{")
    quants = ("Q4_K_M", "UD-Q4_K_XL", "Q6_K", "a-F16", "b-F16")
    assert set(listed()) == {"hf.co/o/r:Q8_0", *(f"o/r:{quant}" for quant in quants)}
    assert listed()["o/r:Q6_K"]["bytes"] == 2 * len("Q6_K/r-Q6_K-00001-of-00002")
    stores = Registry.discover().stores.values()
    assert find_model(stores, "o/r").name == "o/r:Q4_K_M"
    assert find_model(stores, "o/r:q6_k").projector.name == "mmproj-F16.gguf"
    assert find_model(stores, "hf.co/o/r:Q8_0").projector.read_bytes() == b"p"


def test_lm_studios_folder_may_have_moved(listed, home, others):
    moved = shutil.move(home / ".lmstudio/models", home / "elsewhere")
    put(home / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(moved)}).encode())
    assert listed()["pub/Tiny-GGUF:Q4_K_M"]["path"].startswith(str(moved))


def test_rm_takes_back_what_pull_brought_and_nothing_else(bee, listed, home, hub, model):
    hub |= {"r-Q8_0.gguf": model, "r-Q4_K_M.gguf": model + b"\0", "r-Q2_K.gguf": model + b"\0\0"}
    put_in_hub_cache(home, "r-Q8_0.gguf", model)
    theirs = contents(home / "hub/models--o--r")
    for spec, name in (("hf.co/o/r", "Q4_K_M"), ("o/r:q2_k", "Q2_K"), ("o/r:Q8_0", "Q8_0")):
        assert bee("models", "pull", spec) == f"o/r:{name}\n"
    sources = {name: each["source"] for name, each in listed().items()}
    assert sources == {"o/r:Q4_K_M": "bee", "o/r:Q2_K": "bee", "o/r:Q8_0": "huggingface"}
    assert "Name one" in bee("models", "rm", "o/r", status=2)
    bee("models", "rm", "o/r:Q4_K_M")
    assert set(listed()) == {"o/r:Q2_K", "o/r:Q8_0"}
    bee("models", "rm", "o/r:Q2_K")
    assert contents(home / "hub/models--o--r") == theirs
    assert "bee models list" in bee("models", "rm", "o/r:Q2_K", status=2)
    assert bee("models", "pull", "o/r") == "o/r:Q4_K_M\n"


def test_a_file_is_pulled_by_its_address(bee, listed, hub, model):
    hub |= {"r-Q8_0.gguf": model, "r-Q2_K.gguf": model + b"\0"}
    assert bee("models", "pull", "https://huggingface.co/o/r/blob/main/r-Q2_K.gguf") == "o/r:Q2_K\n"
    assert listed()["o/r:Q2_K"]["source"] == "bee"


def test_a_converted_model_goes_with_its_folder(bee, listed, home, model):
    put(home / "bee/models/o--r/r-Q8_0.gguf", model)
    assert listed()["o/r:Q8_0"]["source"] == "bee"
    bee("models", "rm", "o/r")
    assert list((home / "bee/models").iterdir()) == []


def test_a_name_that_is_no_repository_touches_nothing(bee, home):
    assert "OWNER/NAME" in bee("models", "pull", "qwen3:8b", status=2)
    assert contents(home) == {}
