"""The lint for the emulator's blind spots and, on a Mac, Apple's own compiler."""

import contextlib
import sys

import pytest
from bee_backend_metal import fragments
from bee_backend_metal.framework import MetalGpu, find_device
from bee_backend_metal.objc import Runtime
from bee_backend_metal.sources import KERNELS, WEIGHT_TYPES, Library
from metal_emulator import compiler, lint, operations

from bee_core.testing.driver import installed

DELTA = (("KEY_HEADS", 16), ("VALUE_HEADS", 32), ("KEY_DIM", 128), ("VALUE_DIM", 128), ("TAPS", 4))
HEAD = ("HEAD_DIM", 128)
ONE_INPUT = (("INPUTS", 1), ("WIDTH", 32), ("WIDTH_0", 32))
COPY = "inline void apply(device const float* x, device float* out, uint lane) { *out = *x; }"
CODECS = [codec for codec, backend in installed().kernels if backend == "metal"]


def with_codec(file, codec, *constants):
    encoding = installed().encoding(codec, 128, "metal")
    return Library(file, (HEAD, *constants), fragments=fragments.of_codecs(encoding, encoding))


ONE_OF_EACH = [
    Library("rowwise.metal"),
    Library("norm.metal", (("QUADS", 1),)),
    Library("hadamard.metal", (("SIZE", 1024),)),
    Library("custom.metal", ONE_INPUT, fragments=(("op_fragment", COPY),)),
    Library("convolve.metal"),
    Library("experts.metal"),
    Library("delta.metal", DELTA),
    Library("heads.metal", (HEAD,)),
    Library("matvec.metal", (("ROWS", 4),), "Q4_K"),
    Library("matvec_matrix.metal", (("ROWS", 16),), "Q4_0"),
    Library("matmul.metal", (), "IQ3_XXS"),
    with_codec("seal.metal", "q5_1"),
    with_codec("attention.metal", "f16", ("TILES", 4)),
    Library(
        "attention.metal", (("HEAD_DIM", 512), ("TILES", 2)), "", fragments.of_codecs(None, None)
    ),
]
BY_TYPE = [Library("matvec.metal", (("ROWS", 1),), kind) for kind in sorted(WEIGHT_TYPES)]
BY_CODEC = [with_codec("attention.metal", codec, ("TILES", 1)) for codec in CODECS]
SEALING = [with_codec("seal.metal", codec) for codec in CODECS]


def kernel(body="", parameters="", before=""):
    return (
        f"#include <metal_stdlib>\nusing namespace metal;\n{before}\n"
        f"kernel void k(device float* out [[buffer(0)]]{parameters}) {{\n{body}\n}}\n"
    )


def test_the_kernels_and_fragments_pass_the_lint():
    assert {library.file for library in ONE_OF_EACH} == {p.name for p in KERNELS.glob("*.metal")}
    assert {str(each): lint.faults(each.text()) for each in ONE_OF_EACH + BY_CODEC} == {
        str(each): [] for each in ONE_OF_EACH + BY_CODEC
    }


@pytest.mark.parametrize(
    "library",
    [*ONE_OF_EACH, *(pytest.param(each, marks=pytest.mark.slow) for each in BY_TYPE + BY_CODEC)],
    ids=str,
)
def test_every_pointer_names_its_address_space(emulator, library):
    assert lint.unqualified_pointers(library.text()) == []


@pytest.mark.parametrize("body", ["float* p = out;", "float& p = *out;", "*(float*)out = 1.0f;"])
def test_an_unqualified_pointer_is_found(emulator, body):
    assert lint.unqualified_pointers(kernel(body))


@pytest.mark.parametrize(
    "text",
    [
        kernel("long long x = 0;"),
        kernel("goto end; end:;"),
        kernel("auto f = [&]() { return 1; };"),
        kernel("out[0] = float4(1.0f).s0;"),
        kernel("float4 v = (float4)(1.0f, 2.0f, 3.0f, 4.0f);"),
        kernel("out[0] = __builtin_expf(1.0f);"),
        kernel("int vertex = 0;"),
        kernel("out[0] = tanh(out[0]);"),
        kernel("out[0] *= 0.5;"),
        kernel("half sum = 0; sum += half(out[0]);"),
        kernel("threadgroup_barrier(mem_flags::mem_none);"),
        kernel(parameters=", device float* again [[buffer(0)]]"),
        kernel(parameters=", device float* far [[buffer(31)]]"),
        kernel(parameters=", uint place [[threadgroup_position_in_grid]]"),
        kernel(parameters=", uint lane [[thread_index_in_simd_group]]"),
        kernel(before="#define HALF_MAX 65504.0f"),
        kernel(before="struct A {};\nstruct B : A {};"),
        kernel(before="inline int f(int n) {\n    return n ? f(n - 1) : 0;\n}"),
        kernel(before="inline float level(float x) {\n    return x;\n}"),
    ],
)
def test_the_lint_finds_each_blind_spot(text):
    assert lint.faults(kernel("out[0] = 0.5f;")) == []
    assert lint.faults(text)


@pytest.mark.slow
@pytest.mark.parametrize("library", ONE_OF_EACH, ids=str)
def test_the_source_builds_for_an_nvidia_card(emulator, library):
    for name in compiler.signatures(library.text()):
        assert f".entry {name}(" in compiler.ptx(library.text()).read_text()


def test_operations_are_counted_in_the_main_loop_alone(emulator):
    def count(body):
        loop = f"for (uint i = 0; i < n[0]; i++) {{ {body} }}"
        text = kernel(
            f"float x = log(out[0]); {loop} out[1] = x;", ", device uint* n [[buffer(1)]]"
        )
        return operations.in_main_loop(text, "k")

    step = "x = fma(x, x, 1.0f);"
    assert count(step * 9) == count(step) + 8 < 14


@pytest.mark.skipif(sys.platform != "darwin", reason="Apple's compiler needs macOS")
def test_apples_compiler_accepts_the_source():
    """This needs no M1, so it also runs in a virtual machine."""
    if not find_device(Runtime.system()):
        pytest.skip("Metal finds no device")
    with contextlib.closing(MetalGpu(Runtime.system())) as gpu:
        assert all(map(gpu.compile, ONE_OF_EACH + BY_TYPE + BY_CODEC + SEALING))
