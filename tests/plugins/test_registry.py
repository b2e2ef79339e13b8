import subprocess
import sys
from types import SimpleNamespace

import gguf
import pytest

from bee_core import ConfigError, Engine, hookimpl
from bee_core.contracts.codec import Codec
from bee_core.plugins.registry import Registry

CONTROLLER = """
from bee_core import hookimpl
from bee_core.contracts.strategy import ControllerType

@hookimpl
def bee_controllers():
    return [ControllerType({name!r}, "", None)]
"""
FAULTY = {
    "crashes": ("raise ImportError('libmagic.so is missing')", "libmagic.so"),
    "too_new": ("BEE_CONTRACT = 99\n" + CONTROLLER.format(name="future"), "contract version 99"),
    "odd_contract": ("BEE_CONTRACT = '1.0'", "BEE_CONTRACT to '1.0'"),
    "takes_a_flag": (
        "from bee_core import hookimpl\n"
        "from bee_core.contracts.options import Option\n"
        "bee_options = hookimpl(lambda: [Option(('--mood', '-m'), str, None, '')])",
        "'-m', which is already among the flags",
    ),
    "misspelt": (
        CONTROLLER.format(name="x").replace("bee_controllers", "bee_control"),
        "bee_control",
    ),
    "clashes": (CONTROLLER.format(name="fixed"), "'fixed'"),
    "wrong_type": (
        CONTROLLER.format(name="y").replace("bee_controllers", "bee_guards"),
        "GuardType",
    ),
}


def test_faulty_plugins_are_named_and_skipped_while_the_rest_load(tmp_path, monkeypatch):
    sources = {name: source for name, (source, _) in FAULTY.items()}
    for name, source in {**sources, "sound": CONTROLLER.format(name="sound")}.items():
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[bee]\n{name} = {name}\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry.discover()
    faults = {plugin.name: plugin.fault for plugin in registry.plugins if plugin.fault}
    assert faults.keys() == FAULTY.keys()
    for name, (_, cause) in FAULTY.items():
        assert cause in faults[name]
    assert "sound" in registry.controllers
    assert "future" not in registry.controllers


def test_a_plugin_passed_by_hand_is_not_skipped_in_silence():
    plugin = SimpleNamespace(BEE_CONTRACT=99, bee_options=hookimpl(lambda: []))
    with pytest.raises(ConfigError, match="Upgrade bee-core"):
        Registry.discover([plugin])


@pytest.mark.parametrize(
    ("options", "package"),
    [
        ({"cache_type_k": "turbo3"}, "bee-kvquant-turbo"),
        ({"spec_type": "copyspec"}, "bee-spec-copyspec"),
        ({"spec_dm_controller": "profit"}, "bee-control-adaptive"),
        ({"backend": "cuda"}, "bee-backend-cuda"),
        ({"spec_branch_budget": 4}, "bee-spec-ddtree"),
    ],
)
def test_core_alone_names_the_package_to_install(tiny, options, package):
    registry = Registry.discover(installed=False)
    with pytest.raises(ConfigError, match=package):
        Engine(registry.settings(model=tiny(), **options), registry)


def test_a_mistyped_option_of_an_installed_plugin_is_not_blamed_on_its_package():
    with pytest.raises(ConfigError, match="Did you mean spec_dm_fringe_min"):
        Registry.discover().settings(spec_dm_fringe_mni=0.1)


@pytest.mark.parametrize(
    ("architecture", "advice"),
    [("dflash", "bee-spec-dflash"), ("novel", "one of llama, qwen2"), (None, "bee-spec-dflash")],
)
def test_a_drafter_that_nothing_reads_is_refused(tiny, tmp_path, architecture, advice):
    drafter = tmp_path  # A folder of safetensors.
    if architecture:
        writer = gguf.GGUFWriter(drafter := tmp_path / "drafter.gguf", architecture)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    registry = Registry.discover(installed=False)
    with pytest.raises(ConfigError, match=f"No strategy can use.*{advice}"):
        Engine(registry.settings(model=tiny(), model_draft=drafter), registry)


def test_options_answer_to_every_long_flag():
    settings = Registry.discover().settings(
        model_draft="d.gguf", no_mmap=True, temp="0.5", top_k=None
    )
    assert (settings["spec_draft_model"], settings["mmap"], settings["temperature"]) == (
        "d.gguf",
        False,
        0.5,
    )
    assert settings.stated == {"spec_draft_model", "mmap", "temperature"}


def test_discovery_imports_nothing_heavy():
    heavy = {
        "cupy",
        "torch",
        "huggingface_hub",
        "starlette",
        "uvicorn",
        "gguf",
        "jinja2",
        "PIL",
    }
    program = (
        "import sys; from bee_core.plugins.registry import Registry;"
        "assert not Registry.discover().skipped(); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert not heavy.intersection(loaded.stdout.split())


def test_a_codec_whose_pages_would_be_misaligned_is_refused(tiny):
    codec = Codec("odd", "", lambda size: SimpleNamespace(head_dim=size, nbytes=8196, basis=None))
    plugin = type("Odd", (), {"bee_kv_codecs": hookimpl(lambda self: [codec])})()
    with pytest.raises(ConfigError, match=r"odd.*8196.*multiple of 16"):
        Engine.load(tiny(), plugins=[plugin], backend="cpu", cache_type_k="odd")
