"""Finding, converting, planning and refusing projectors."""

import json
import shutil

import numpy as np
import pytest

from bee_core import ConfigError, Engine, ModelError, RequestError
from bee_core.cli.main import main
from bee_core.loading import hub_client


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"projector_type": "gemma3"}, r"'gemma3'.*Qwen.*SmolVLM"),
        ({"projector_type": "idefics3"}, r"for SmolVLM, which .* is not"),
        ({"has_vision_encoder": None}, "not a projector for images"),
        ({"vision.block_count": 3}, r"lacks the tensor v\.blk\.2"),
        ({"vision.attention.head_count": 5}, "heads"),
        ({"vision.patch_size": 0}, "patch_size"),
        ({"vision.image_size": 512}, "position_embd"),
        ({"vision.image_std": [0.5]}, "image_std"),
        ({"vision.spatial_merge_size": 3}, r"mm\.0"),
    ],
)
def test_a_wrong_header_is_refused(load, projector, keys, message):
    with pytest.raises(ModelError, match=message):
        load(mmproj=projector(keys))


def test_a_projector_for_another_model_is_refused(load, projector, target):
    narrower = projector(edit=lambda t: {name: t[name][:64] for name in t if "mm.2" in name})
    with pytest.raises(ModelError, match=r"64 wide.*128 wide"):
        load(mmproj=narrower)
    with pytest.raises(ModelError, match=r"for Qwen 3\.5.*is not"):
        load(target("qwen3"))  # The same width and markers, but no M-RoPE.
    with pytest.raises(ModelError, match="DeepStack"):
        load(mmproj=projector(edit=lambda t: {"v.deepstack.0.fc1.bias": t["mm.0.bias"]}))
    with pytest.raises(ModelError, match="not a projector"):
        load(mmproj=target())


def test_a_tower_that_gives_nan_fails_only_that_request(load, projector, ask, noise):
    with load(mmproj=projector(edit=lambda t: {"mm.2.bias": t["mm.2.bias"] * np.nan})) as engine:
        with pytest.raises(ModelError, match="NaN"):
            engine.generate(ask(noise(8, 8)))
        assert engine.generate("abc", max_tokens=2).tokens


def test_limits_that_leave_no_room(load, smol):
    with pytest.raises(ConfigError, match=r"min-tokens 65.*max-tokens 64"):
        load(image_min_tokens=65)
    with pytest.raises(ConfigError, match=r"4 tokens.*max-tokens 3"):
        load(smol.model, mmproj=smol.projector, image_max_tokens=3)


@pytest.mark.parametrize("options", [{"mmproj": None}, {"no_mmproj": True}])
def test_a_text_only_model_refuses_images(load, ask, noise, options):
    with load(**options) as engine, pytest.raises(RequestError, match="--mmproj"):
        engine.generate(ask(noise(8, 8)))


@pytest.fixture
def bee(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


def test_the_plan_counts_the_projector(bee, target, projector):
    def vision(*flags):
        return json.loads(bee("plan", "-m", target(), "--backend", "cpu", "--json", *flags)[1])[
            "vision"
        ]

    path = projector()
    assert vision() == 0
    assert path.stat().st_size < vision("-mm", path, "--image-max-tokens", 64) < vision("-mm", path)


def test_without_offload_the_tower_runs_on_the_cpu(load, engine, embed, noise):
    with load(backend="reference", no_mmproj_offload=True) as split:
        assert np.array_equal(embed(split, noise(96, 96)), embed(engine, noise(96, 96)))
    with load(backend="reference") as whole:
        assert not np.array_equal(embed(whole, noise(96, 96)), embed(engine, noise(96, 96)))


def test_commands_convert_and_run(bee, smol, noise, tmp_path):
    projector, image = tmp_path / "p.gguf", tmp_path / "image.png"
    assert bee("mmproj", smol.folder, "-o", projector)[0] == 0
    run = ("run", "-m", smol.model, "-mm", projector, "-t", 1, "-n", 1, "-p", "?", "--image", image)
    image.write_bytes(noise(8, 8))
    assert json.loads(bee(*run, "--json")[1])["timings"]["prompt_n"] > 40
    image.write_bytes(noise(8, 8)[:80])
    status, _, errors = bee(*run)
    assert status == 2
    assert "damaged" in errors


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"model_type": "llava"}, "only SmolVLM"),
        ("config.json", {"vision_config": {"num_hidden_layers": 3}}, "layers.2"),
        ("config.json", {"scale_factor": -1}, "not a count"),
        ("preprocessor_config.json", {"size": 3}, "whole projector"),
    ],
)
def test_a_bad_checkpoint_writes_nothing(bee, smol, tmp_path, name, change, message):
    file = shutil.copytree(smol.folder, tmp_path / "copy") / name
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    status, _, errors = bee("mmproj", file.parent, "-o", tmp_path / "p.gguf")
    assert status == 2
    assert message in errors
    assert not list(tmp_path.glob("p.gguf*"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for a repository. `paths` are its files; `used` notes visits and downloads."""

    class Repository:
        paths, used, offline = {}, [], False

        def __init__(self, name):
            self.name, self.files = name, sorted(self.paths)
            self.used.append(name)

        def download(self, names):
            self.used += names
            return [self.paths[name] for name in names]

    def takes_images(**options):
        Repository.used.clear()
        with Engine.load(hf_repo="owner/tiny", backend="cpu", threads=1, **options) as engine:
            return engine.takes_images

    Repository.takes_images = takes_images
    monkeypatch.setattr(hub_client, "Repository", Repository)
    monkeypatch.setenv("BEE_CACHE", str(tmp_path))
    return Repository


def test_hf_brings_the_projector_once(hub, target, projector):
    names = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "a.mmproj-Q8_0.gguf"]
    hub.paths = {"m-Q8_0.gguf": target()} | dict.fromkeys(names, projector())
    assert not hub.takes_images(no_mmproj=True)
    assert hub.used == ["owner/tiny", "m-Q8_0.gguf"]
    assert hub.takes_images()
    assert hub.used == ["owner/tiny", "mmproj-F16.gguf"]
    assert hub.takes_images()
    assert not hub.used


def test_hf_converts_a_checkpoint_s_projector(hub, smol):
    hub.paths = {path.name: path for path in smol.folder.iterdir()}
    assert hub.takes_images()
    assert hub.takes_images()
    assert not hub.used


def test_a_text_only_model_never_asks_for_one(hub, target):
    hub.paths = {"m-Q8_0.gguf": target("qwen3")}
    assert not hub.takes_images()
    assert hub.used == ["owner/tiny", "m-Q8_0.gguf"]


@pytest.mark.parametrize("offline", [False, True])
def test_a_missing_projector_is_remembered_unless_offline(hub, target, offline):
    hub.paths, hub.offline = {"m-Q8_0.gguf": target()}, offline
    assert not hub.takes_images()
    assert not hub.takes_images()
    assert bool(hub.used) == offline


def test_an_unusable_projector_leaves_the_model_running(hub, target, projector, caplog):
    hub.paths = {"m.gguf": target(), "mmproj.gguf": projector({"projector_type": "gemma3"})}
    assert not hub.takes_images()
    assert "without images" in caplog.text
