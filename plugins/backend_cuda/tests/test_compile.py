"""NVRTC without a card: every kernel and fragment, for each family of cards."""

import itertools

import pytest
from bee_backend_cuda import CUDA
from bee_backend_cuda.cards import Card
from bee_backend_cuda.compiler import Compiler, sources
from bee_backend_cuda.formats import FORMATS
from bee_backend_cuda.launches import Module
from bee_backend_cuda.lowering.context import Resources
from bee_backend_cuda.rows import DRAW, TOP
from bee_backend_cuda.sizing import modules as modules_in
from bee_backend_cuda.sizing import plan
from bee_backend_cuda.weights import WeightStore

from bee_core.contracts.errors import DeviceError
from bee_core.testing.driver import installed, make_program
from bee_core.testing.tiny_models import tiny_model

ELF = b"\x7fELF"


def modules_of(card, model, **options):
    """One variant of each kernel for each of its formats and fragments."""
    resources = Resources(make_program(CUDA, model.graph, **options), WeightStore(), card)
    found = sorted(modules_in(resources, plan(resources)), key=repr)
    return {(m.file, m.headers, dict(m.defines).get("ROUTED")): m for m in found}.values()


def in_pairs(names):
    names = sorted(names)
    return itertools.zip_longest(names[::2], names[1::2], fillvalue=names[0])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 89, 90, 120])
def test_every_kernel_and_fragment_compiles(nvrtc, architecture):
    card = Card(0, "any", architecture, 128, (227 if architecture == 90 else 99) * 1024)
    modules = {TOP, DRAW, *modules_of(card, tiny_model("qwen35moe", head_dim=256))}
    dense = tiny_model(layers=1, head_dim=128)
    for keys, values in in_pairs(c for c, backend in installed().kernels if backend == "cuda"):
        found = modules_of(card, dense, keys=keys, values=values, prefill_rows=8, draft_rows=8)
        modules.update(module for module in found if module.headers)
    modules.update(Module.of("weights.cu", FORMAT=kind) for kind in FORMATS)
    plain = {"WARPS": 4, "TILES": 1, "ROW_TILES": 1, "GATED": 0, "FUNCTION": "COPY"}
    narrow, wide = (
        {"ROUTED": 0, "TILED": 1, "RESIDENT": 4, "AHEAD": 1},
        {"TILES": 2, "ROW_TILES": 8, "WARP_GROUPS": int(architecture == 90)},
    )
    for first, second in in_pairs(FORMATS):
        modules.add(Module.of("matmul.cu", FIRST=first, SECOND=second, **plain, **narrow))
    modules.add(Module("convolve.cu"))
    modules.add(Module.of("matmul_wide.cu", FIRST="Q4_K", **plain | wide))
    fragment = (
        "constexpr int WIDTH = 1, INPUT_WIDTHS[] = {1}; void apply(const float **, float *) {}"
    )
    modules.add(Module("custom.cu", headers=(("op_fragment.cuh", f"__device__ {fragment}"),)))

    assert {module.file for module in modules} == {name for name in sources() if name[-3:] == ".cu"}
    assert all(image.startswith(ELF) for image in Compiler(architecture).images(modules).values())


def test_the_disk_cache_is_used_and_a_damaged_entry_is_not(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("BEE_CACHE", str(tmp_path))
    image = Compiler(86).images([TOP])[TOP]
    (entry,) = (tmp_path / "cuda").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert Compiler(86).images([TOP])[TOP] == image
    monkeypatch.setattr(Compiler, "compile", lambda *_: pytest.fail("compiled again"))
    assert Compiler(86).images([TOP])[TOP] == image


def test_a_cache_that_cannot_be_written_only_costs_time(nvrtc, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BEE_CACHE", str(tmp_path / "file"))
    assert Compiler(86).images([TOP])[TOP].startswith(ELF)


def test_a_card_newer_than_nvrtc_gets_ptx(nvrtc):
    assert b".entry top" in Compiler(990).compile(TOP)


def test_a_broken_fragment_is_reported_in_one_line(nvrtc):
    headers = (("key_fragment.cuh", "not C++"), ("value_fragment.cuh", ""))
    module = Module.of("seal.cu", HEAD_DIM=64, KV_HEADS=1)._replace(headers=headers)
    with pytest.raises(DeviceError, match=r"^NVRTC.*key_fragment.*cache type.*$"):
        Compiler(86).compile(module)
