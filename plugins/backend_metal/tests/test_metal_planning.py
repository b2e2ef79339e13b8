"""Declaring, negotiating and planning, which need no Mac and no emulator."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from bee_backend_metal import METAL, fragments, machine
from bee_backend_metal.device import MetalDevice
from bee_backend_metal.tables import count_splits
from metal_emulator import EmulatedGpu

import bee_core
from bee_core.contracts.codec import CodecKernels
from bee_core.contracts.errors import ConfigError
from bee_core.planning.blueprint import Blueprint
from bee_core.planning.sources import Sources
from bee_core.plugins.registry import Registry
from bee_core.testing.conformance.graphs import attention_graphs
from bee_core.testing.driver import installed, make_program
from bee_core.testing.tiny_models import tiny_model, write_tiny_model

pytest.importorskip("bee_kvquant_turbo")


def bee(*words):
    command = [sys.executable, "-m", "bee_core", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf", "qwen3moe")


def test_tcq_is_refused_with_what_would_work(tiny):
    done = bee("plan", "-m", tiny, "--backend", "metal", "--cache-type-v", "turbo3_tcq")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert all(word in done.stderr for word in ("turbo3_tcq", "turbo3,", "turbo4", "--backend cpu"))


def test_a_plugin_with_the_missing_kernel_lifts_the_refusal(tiny):
    @bee_core.hookimpl
    def bee_codec_kernels():  # Negotiation runs no kernel, so any source will do.
        return [CodecKernels("turbo3_tcq", "metal", lambda page_format: fragments.floats("f16"))]

    def draw(*plugins):
        registry = Registry.discover(plugins)
        settings = registry.settings(model=str(tiny), cache_type_v="turbo3_tcq")
        return Blueprint.draw(Sources.open(registry, settings), settings, METAL)

    with pytest.raises(ConfigError, match="turbo3_tcq"):
        draw()
    plugin = SimpleNamespace(__name__="tcq", BEE_CONTRACT=1, bee_codec_kernels=bee_codec_kernels)
    program = draw(plugin).program
    assert program.cache.values.codec == "turbo3_tcq"
    assert METAL.size([program], installed().settings())[0].kv_cache.device > 0


def test_bee_plugins_says_that_no_mac_has_run_it():
    description = json.loads(bee("plugins", "--json").stdout)["backends"]["metal"]["description"]
    if sys.platform == "darwin" and "Metal is" not in description:
        pytest.skip(f"this Mac cannot use Metal: {description}")
    for words in ("emulation", "has not run on Apple hardware", "bee bench --backend metal"):
        assert words in description


def test_experts_go_to_the_cpu_only_when_they_overfill_the_gpu():
    graph = tiny_model("qwen3moe").graph

    def on_host(**values):
        settings = installed().settings().replace(**values)
        return [op.kind for op in METAL.leaves_to_host(graph, settings)]

    assert on_host(memory=1 << 30) == on_host(memory=1 << 20, metal_experts="gpu") == []
    assert on_host(memory=1 << 20) == on_host(metal_experts="cpu") == ["Experts"] * 2


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [("llama", {"head_dim": 320}, "head size.*320"), ("qwen35", {"delta_dim": 24}, "DeltaNet.*24")],
)
def test_a_shape_without_kernels_is_refused_before_loading(architecture, options, message):
    program = make_program(METAL, tiny_model(architecture, **options).graph)
    with pytest.raises(ConfigError, match=f"{message}.*--backend cpu"):
        METAL.size([program], installed().settings())


def test_a_sliding_layers_memory_is_flat_in_the_context():
    def cache_bytes(context, window):
        graph = attention_graphs(window=window)["main"]
        program, gpu = make_program(METAL, graph, context=context), EmulatedGpu()
        (footprint,) = METAL.size([program], installed().settings())
        MetalDevice(gpu, installed().settings()).load(program)
        assert sum(buffer.wired_bytes for buffer in gpu.wired) == footprint.total.device
        return footprint.kv_cache.device

    assert cache_bytes(8192, 1024) == cache_bytes(131072, 1024) < cache_bytes(8192, None)


def test_splits_grow_with_the_logarithm_of_the_context():
    keys = (1, 512, 513, 1024, 1025, 3072, 3073, 262144)
    assert [count_splits(count) for count in keys] == [4, 4, 8, 8, 12, 16, 20, 68]


def write_header(shape, path):
    """A published model's header, before a hole of the right size."""
    source = Path(__file__).parents[3] / "benchmarks" / "synth_gguf.py"
    spec = importlib.util.spec_from_file_location("synth_gguf", source)
    synth = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(synth)
    sizes = synth.SHAPES[shape]
    writer, total = gguf.GGUFWriter(path, sizes["arch"]), 0
    synth.add_metadata(writer, sizes)
    synth.add_vocabulary(writer, sizes["vocab"])
    for name, dimensions, kind in synth.tensors(sizes):
        values, block = gguf.GGML_QUANT_SIZES[kind]
        nbytes = int(np.prod(dimensions)) // values * block
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), nbytes, kind)
        total += nbytes + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "context", "strategy"),
    [
        ("qwen3.6-35b-a3b", 8192, ""),
        ("qwen3-8b", 16384, "dflash"),
        ("qwen3-14b", 16384, "copyspec"),
    ],
)
def test_three_set_ups_fit_a_16_gb_mac(tmp_path, shape, context, strategy):
    words = ["plan", "-m", write_header(shape, tmp_path / "model.gguf"), "-c", context, "--json"]
    words += ["--backend", "metal", "--memory", "16G", "-ctk", "turbo3", "-ctv", "turbo3"]
    if strategy:
        words += ["--spec-type", strategy]
    if strategy == "dflash":
        words += ["-md", write_header("qwen3-8b-dflash", tmp_path / "drafter.gguf")]
    done = bee(*words)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert plan["fits"] and plan["ctx_size"] == context
    assert 0 < plan["device"]["total"] <= machine.usual_working_set(16 << 30)
    assert any("run on the CPU" in note for note in plan["notes"]) == (not strategy)
