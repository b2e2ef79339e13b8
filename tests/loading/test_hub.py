"""The real hub client, against a stand-in for Hugging Face on the loopback interface."""

import contextlib
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time
import urllib.parse

import numpy as np
import pytest
from huggingface_hub import constants, file_download

from bee_core import ConfigError, ModelError, progress
from bee_core.cli.main import main
from bee_core.loading import hub_client
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.hub import fetch_companion_drafter, fetch_drafter, fetch_model
from bee_core.planning.sources import Sources
from bee_core.plugins.registry import Registry
from bee_core.testing.tiny_models import write_tiny_model

REPO, COMMIT = "owner/tiny", "c" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(self.path)
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        status, headers = hub.refusal or (200, {})
        if hub.limited:
            hub.limited -= 1
            status, headers = 429, {"Retry-After": hub.retry_after}
        if name:
            body = hub.files[name]
        else:
            siblings = [{"rfilename": file} for file in hub.files]
            body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode()
        headers = headers | {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        if wanted := self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            first, stop = int(first), min(int(last or len(body)) + 1, len(body))
            headers["Content-Range"] = f"bytes {first}-{stop - 1}/{len(body)}"
            status, body = 206, body[first:stop]
            hub.resumed_at.append(first)
        headers["Content-Length"] = len(body)
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            hub.served.append(name)
            hub.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if name and hub.hangs_up else body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.served, server.refusal, server.hangs_up = {}, [], None, False
    server.sent = 0
    server.limited, server.retry_after, server.resumed_at = 0, 2, []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "bee"))
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(progress, "_enabled", False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def model(tmp_path, write_gguf):
    return write_gguf(tmp_path / "model.gguf", {"t": np.ones((300, 1024), np.float32)}).read_bytes()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        ("m-Q2_K m-Q8_0 m.q4_k_m", "", "m.q4_k_m"),
        ("m-Q2_K m-Q8_0", ":latest", "m-Q8_0"),
        ("a.mmproj-Q8_0 imatrix z-Q5_K_S", "", "z-Q5_K_S"),
        ("m-BF16 mmproj-F16 z-F16", ":f16", "z-F16"),
        ("m-Q2_K_L m-UD-Q2_K_XL z-Q2_K", ":Q2_K", "z-Q2_K"),
        ("m-Q2_K m-UD-Q2_K_XL", ":UD-Q2_K_XL", "m-UD-Q2_K_XL"),
        ("dflash-m-Q4_K_M m-Q8_0", "", "m-Q8_0"),
        ("mtp-Z-8B-Q4_K_M eagle3-z-Q8_0 z-8B-Q5_K_S", "", "z-8B-Q5_K_S"),
        ("m-m-Q4_K_M m-Q8_0", "", "m-m-Q4_K_M"),
    ],
)
def test_chooses_as_llama_cpp_does(hub, model, names, quant, chosen):
    hub.files = {f"{name}.gguf": model for name in names.split()}
    assert fetch_model(REPO + quant).name == f"{chosen}.gguf"
    assert hub.served == ["", f"{chosen}.gguf"]


def test_a_named_file_and_an_absent_one(hub, model):
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "m-IQ3_XXS.gguf", "mmproj-F16.gguf"], model)
    assert fetch_model(f"hf.co/{REPO}", "m-IQ3_XXS.gguf").name == "m-IQ3_XXS.gguf"
    with pytest.raises(ModelError, match=r"no F16. Choose from IQ3_XXS, Q8_0\.$"):
        fetch_model(f"{REPO}:f16")
    with pytest.raises(ModelError, match=r"other\.gguf"):
        fetch_model(REPO, "other.gguf")


@pytest.mark.parametrize(
    ("page", "chosen"),
    [
        ("tree/main", "m-Q8_0.gguf"),
        ("blob/main/m-Q2_K.gguf", "m-Q2_K.gguf"),
        ("resolve/main/m-Q2_K.gguf?download=true", "m-Q2_K.gguf"),
    ],
)
def test_an_address_from_the_browser(hub, model, page, chosen):
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "m-Q2_K.gguf"], model)
    address = f"https://huggingface.co/{REPO}/{page}"
    assert fetch_model(address).name == fetch_drafter(address).name == chosen


def test_all_parts_are_fetched_and_a_lost_one_again(hub, tmp_path, write_gguf):
    (folder := tmp_path / "parts").mkdir()
    tensors = {name: np.ones(32, np.float32) for name in "abc"}
    write_gguf(folder / "m-Q8_0.gguf", tensors, split_max_tensors=1)
    hub.files = {f"Q8_0/{name}": content for name, content in files_of(folder).items()}
    fetch_model(REPO).with_name("m-Q8_0-00003-of-00003.gguf").unlink()
    assert list(open_gguf(fetch_model(REPO)).weights) == ["a", "b", "c"]


def test_safetensors_are_converted_once_for_each_type(hub, checkpoint, tmp_path, capfd):
    hub.files = files_of(checkpoint(shards=2)[0]) | {"pytorch_model.bin": b"large"}
    for quant, kind in (("", "Q8_0"), (":f16", "F16")):
        path = fetch_model(REPO + quant)
        assert path.is_relative_to(tmp_path / "bee")
        assert open_gguf(path).weights["blk.0.ffn_up.weight"].type == kind
    written = path.stat().st_mtime_ns
    assert fetch_drafter(f"{REPO}:F16").stat().st_mtime_ns == written
    assert sorted(filter(None, hub.served)) == sorted(hub.files.keys() - {"pytorch_model.bin"})
    assert capfd.readouterr() == ("", "")


def test_an_unknown_architecture_is_refused_before_its_weights(hub, checkpoint):
    hub.files = files_of(checkpoint("mamba")[0])
    with pytest.raises(ModelError, match="mamba"):
        fetch_model(REPO)
    assert hub.served == ["", "config.json"]


def test_a_drafter_is_its_gguf_or_its_folder(hub, checkpoint, model):
    hub.files = files_of(checkpoint("qwen3", architectures=["DFlashDraftModel"])[0])
    assert sorted(files_of(fetch_drafter(REPO))) == ["config.json", "model.safetensors"]
    hub.files = dict.fromkeys(["a-Q8_0.gguf", "dflash-a-Q8_0.gguf"], model)
    assert fetch_drafter(f"{REPO}:Q8_0").name == "dflash-a-Q8_0.gguf"


def test_a_drafter_that_claims_its_targets_class_is_not_converted(hub, checkpoint):
    hub.files = files_of(checkpoint("qwen3", dflash_config={"target_layer_ids": [0]})[0])
    assert fetch_drafter(REPO).is_dir()


def test_a_warm_start_needs_no_network_and_no_slow_import(hub, model):
    hub.files = {"m.gguf": model}
    path = fetch_model(REPO)
    hub.served.clear()
    script = (
        "import sys; from bee_core.loading.hub import fetch_model;"
        f"print(fetch_model({REPO!r}), *{{'huggingface_hub', 'gguf'}} & sys.modules.keys())"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert (printed.strip(), hub.served) == (str(path), [])


def test_a_broken_download_is_not_kept(hub, model, tmp_path, monkeypatch, capsys):
    hub.files, hub.hangs_up = {"m.gguf": model}, True
    monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)
    with pytest.raises(ModelError, match=r"\ACannot download[^\n]*\Z"):
        fetch_model(REPO)
    assert not list((tmp_path / "hub").rglob("*.gguf"))
    hub.hangs_up = False
    capsys.readouterr()
    progress.enable()
    assert fetch_model(REPO).read_bytes() == model
    assert capsys.readouterr().err == "Downloading m.gguf\n"


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(404, "RepoNotFound", "not found"), (403, "GatedRepo", "gated.*HF_TOKEN"), (503, "", "503")],
)
def test_refusals_are_one_line(hub, status, code, cause):
    hub.refusal = status, {"X-Error-Code": code}
    with pytest.raises(ModelError, match=rf"\A.*{REPO}.*{cause}.*\Z"):
        fetch_model(REPO)


def test_offline_serves_what_is_on_disk(hub, checkpoint, monkeypatch):
    hub.files = files_of(checkpoint()[0])
    fetch_model(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model(f"{REPO}:bf16").name == "tiny-BF16.gguf"
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        fetch_model("owner/other")


def test_being_offline_is_said_once(hub, model, monkeypatch, caplog):
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "m-Q2_K.gguf"], model)
    fetch_model(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub_client._warn_offline.cache_clear()
    fetch_model(f"{REPO}:Q8_0")
    fetch_companion_drafter(REPO, ["dflash", "mtp"])
    assert caplog.text.count("cannot be reached") == 1


@pytest.mark.parametrize("spec", ["", "name", "../up/x", "a/b/c", "a/b:", "a/b:../x", "a/b c"])
def test_malformed_names_never_reach_the_network(hub, spec):
    with pytest.raises(ConfigError, match="OWNER/NAME"):
        fetch_model(spec)
    assert not hub.served


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


def test_a_rate_limit_is_waited_out_or_named(hub, model, waits):
    hub.files, hub.limited, hub.retry_after = {"m.gguf": model}, 1, 3600
    with pytest.raises(ModelError, match=r"rate limit.*HF_TOKEN"):
        fetch_model(REPO)
    hub.limited, hub.retry_after = 2, 7
    assert fetch_model(REPO).read_bytes() == model
    assert waits == [7, 7]


def test_a_choice_made_offline_is_not_kept(hub, model, waits):
    hub.files = dict.fromkeys(["m-IQ2_XXS.gguf", "m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"], model)
    fetch_drafter(REPO)
    hub.limited = 99
    with pytest.raises(ModelError, match="Only a drafter"):
        fetch_model(REPO)
    hub.limited = 0
    fetch_model(f"{REPO}:IQ2_XXS")
    hub.limited = 99
    assert fetch_model(REPO).name == "m-IQ2_XXS.gguf"
    hub.limited = 0
    assert fetch_model(REPO).name == "m-Q4_K_M.gguf"


def test_an_interrupted_download_goes_on_and_leaves_no_orphans(hub, model, tmp_path, monkeypatch):
    def interrupt(amount):
        if amount and any(part.stat().st_size for part in tmp_path.rglob("*.incomplete")):
            raise KeyboardInterrupt

    hub.files = {"m.gguf": model}
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1 << 18)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress, "bar", lambda *_, **__: contextlib.nullcontext(interrupt))
        fetch_model(REPO)
    [part] = tmp_path.rglob("*.incomplete")
    names = [f"{part.name.split('.')[0]}.1234.incomplete", "old.incomplete", "new.incomplete"]
    for name in names:
        part.with_name(name).write_bytes(bytes(1 << 19))
    os.utime(part.with_name("old.incomplete"), (0, 0))
    assert fetch_model(REPO).read_bytes() == model
    assert hub.resumed_at == [1 << 18]
    assert [part.name for part in tmp_path.rglob("*.incomplete")] == ["new.incomplete"]


def test_drafters_are_chosen_by_their_kind(hub, model):
    names = ["M-Q4_K_M.gguf", "dflash-M-BF16.gguf", "mtp-M-F16.gguf", "mtp-M-Q8_0.gguf"]
    hub.files = dict.fromkeys(names, model)
    assert fetch_drafter(REPO).name == "dflash-M-BF16.gguf"
    assert fetch_drafter(REPO, strategies=["copyspec", "mtp"]).name == "mtp-M-Q8_0.gguf"
    assert fetch_drafter(f"{REPO}:F16").name == "mtp-M-F16.gguf"
    assert fetch_companion_drafter(f"{REPO}:Q4_K_M", ["mtp", "dflash"]).name == "mtp-M-Q8_0.gguf"
    del hub.files["dflash-M-BF16.gguf"]
    assert fetch_companion_drafter(REPO, ["dflash", "mtp"]).name == "mtp-M-Q8_0.gguf"
    hub.served.clear()
    assert fetch_companion_drafter(REPO, ["copyspec", "dflash"]) is None
    assert not hub.served


def test_a_named_strategy_brings_its_companion(hub, tmp_path):
    drafter = write_tiny_model(tmp_path / "tiny.gguf").read_bytes()
    hub.files = dict.fromkeys(["M-Q8_0.gguf", "dflash-M-Q8_0.gguf"], drafter)
    registry = Registry.discover()
    assert Sources.open(registry, registry.settings(hf_repo=REPO)).draft_file is None
    sources = Sources.open(registry, registry.settings(hf_repo=REPO, spec_type="dflash"))
    assert sources.draft_file.path.name == "dflash-M-Q8_0.gguf"


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_plan_reads_only_headers_and_is_that_of_the_download(
    hub, checkpoint, tmp_path, capsys, kind
):
    model = write_tiny_model(tmp_path / "m-Q8_0.gguf", vocabulary=20_000)
    hub.files = {model.name: model.read_bytes()} if kind == "gguf" else files_of(checkpoint()[0])

    def plan():
        assert main(["plan", "-hf", REPO, "--backend", "cpu", "--memory", "8G", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    from_headers = plan()
    assert hub.sent < sum(map(len, hub.files.values())) / 3
    assert not [path for path in tmp_path.glob("[hb][ue]*/**/*") if path.is_file()]
    fetch_model(REPO)
    assert plan() == from_headers
