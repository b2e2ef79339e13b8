"""Sizes, tables and launches: what the host works out without a card."""

import ctypes
import subprocess
import sys

import pytest
from bee_backend_cuda import CUDA
from bee_backend_cuda.formats import FORMATS, Tiling
from bee_backend_cuda.launches import Buffer, Parameters
from bee_backend_cuda.varying import SHAPE, Resolved

from bee_core import ConfigError
from bee_core.contracts.options import Settings
from bee_core.contracts.weights import Weight
from bee_core.loading.weight_types import WEIGHT_TYPES
from bee_core.testing.driver import make_program
from bee_core.testing.tiny_models import tiny_model


def sizes(*programs):
    return CUDA.size(programs, Settings({}))


def test_declaring_and_sizing_do_not_import_cupy():
    script = (
        "import sys; from bee_backend_cuda import CUDA; from bee_core.testing import driver, "
        "tiny_models; CUDA.size([driver.make_program(CUDA, tiny_models.tiny_model().graph)], {});"
        "sys.exit('cupy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("kind", sorted(FORMATS))
def test_weights_stay_about_as_small_as_in_the_file(kind):
    shape = (1024, 4096)
    weight = Weight("w", kind, shape, WEIGHT_TYPES[kind].nbytes(shape), storage=None)
    assert Tiling.of(weight).nbytes <= 1.085 * weight.nbytes


def test_a_shared_weight_counts_once_and_the_embedding_stays_on_the_host():
    model = tiny_model("qwen3")
    first, second = sizes(*[make_program(CUDA, model.graph)] * 2)
    assert first.weights.host == model.embedding.nbytes
    assert first.weights.device > 0 == second.weights.total
    assert first.kv_cache == second.kv_cache


def test_a_longer_context_costs_its_pages():
    graph = tiny_model("qwen35").graph
    programs = [make_program(CUDA, graph, keys="q4_0", context=n) for n in (2**15, 2**16)]
    short, long = (sizes(program)[0] for program in programs)
    pages = programs[1].cache.pages - programs[0].cache.pages
    assert long.kv_cache.device - short.kv_cache.device == pages * programs[0].page_bytes()
    assert long.scratch.device - short.scratch.device < 2**16


@pytest.mark.parametrize(
    ("architecture", "options", "fault"),
    [
        ("llama", {"head_dim": 36}, "multiple of 8.*36"),
        ("llama", {"head_dim": 576}, "512.*576"),
        ("qwen35", {"delta_dim": 30}, "multiples of 4.*30"),
        ("qwen3moe", {"experts": 40, "top_k": 33}, "32 of 1024.*33 of 40"),
    ],
)
def test_a_shape_without_kernels_is_refused_while_sizing(architecture, options, fault):
    program = make_program(CUDA, tiny_model(architecture, **options).graph)
    with pytest.raises(ConfigError, match=f"{fault}.*--backend cpu"):
        sizes(program)


def test_parameters_are_packed_as_c_lays_them_out():
    class Inner(ctypes.Structure):
        _fields_ = (("count", ctypes.c_int), ("data", ctypes.c_void_p), ("flag", ctypes.c_int))

    class Outer(ctypes.Structure):
        _fields_ = (("x", ctypes.c_float), ("inner", Inner), ("none", ctypes.c_void_p))

    parameters = Parameters((1.5, (SHAPE * -3, Buffer(64, 2**40).at(16 * SHAPE), True), None))
    for rows in (1, 2):
        parameters.pack(Resolved(rows))
        assert parameters.packed.raw == bytes(Outer(1.5, Inner(-3 * rows, 2**40 + 16 * rows, 1)))
