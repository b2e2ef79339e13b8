"""What the runner does with a caller's mistakes, and with a plugin's kernels and faults."""

import ctypes

import attrs
import numpy as np
import pytest

from bee_core import ConfigError
from bee_core.builtin.codecs.f16 import F16Format
from bee_core.builtin.cpu import codec_abi
from bee_core.contracts import ops
from bee_core.contracts.program import Encoding
from bee_core.models.builder import GraphBuilder
from bee_core.testing.conformance.subject import blank
from bee_core.testing.driver import Feed
from bee_core.testing.tiny_models import tiny_model

GRAPH = tiny_model("qwen35", delta_dim=32).graph


def ints(*numbers):
    return np.array(numbers, np.int32)


def capsule(function, name):
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(function, name, None)


BAD_BATCHES = [
    {"tokens": ints(1, 10**6, 3)},
    {"tokens": ints(1, -1, 3)},
    {"tokens": ints(1)},
    {"wanted": ints(3)},
    {"wanted": ints(1, 1)},
    {"coordinates": ints(0, 0, 0)},
    {"segments": []},
]
BAD_SEGMENTS = [
    {"slot": 1},
    {"count": 17},
    {"start": -1},
    {"start": 1023},
    {"parents": ints(-1, 1, 0)},
    {"parents": ints(0, 0, 0)},
    {"pages": None},
    {"pages": ints(10**6, 0, 0)},
    {"seal": range(4, 6)},
    {"start": 600, "seal": range(2), "pages": ints(0, 1, 2)},
]


def test_bad_batches_are_refused_and_change_nothing(on_cpu):
    with on_cpu(GRAPH) as driver:
        driver.prefill(range(260))
        good = driver.batch(Feed([1, 2, 3], parents=[-1, 0, 0]))
        wanted = driver.runner.forward(good).result.numpy().copy()
        segments = [{"segments": [attrs.evolve(good.segments[0], **c)]} for c in BAD_SEGMENTS]
        for change in BAD_BATCHES + segments:
            with pytest.raises(ValueError, match="CPU backend was given"):
                driver.runner.forward(attrs.evolve(good, **change))
        driver.runner.forward(good)
        for paths in ({0: [1]}, {0: [0, 1, 2]}, {0: [0, 3]}, {1: [0]}):
            with pytest.raises(ValueError, match="path"):
                driver.runner.commit(paths)
        assert np.array_equal(driver.runner.forward(good).result.numpy(), wanted)


def test_a_reference_codec_may_raise_on_any_thread(on_cpu):
    class Broken(F16Format):
        def encode(self, values, skip):
            raise ZeroDivisionError

    with on_cpu(GRAPH, threads=3, keys=Encoding("broken", Broken(64))) as driver:
        with pytest.raises(ZeroDivisionError):
            driver.prefill(range(200))
        driver.reset()
        assert np.isfinite(driver.prefill(range(100))).all()


@pytest.mark.parametrize("as_mapping", [True, False])
def test_misdeclared_kernels_are_refused(on_cpu, as_mapping):
    wrong = capsule(1, codec_abi.DECODE)
    kernels = {"portable": codec_abi.PageKernels(encode=wrong, decode=wrong)}
    keys = Encoding("odd", F16Format(64), kernels if as_mapping else "source text")
    with pytest.raises(ConfigError, match="Update"), on_cpu(GRAPH, keys=keys):
        pass


def test_a_custom_kernel_runs_and_an_output_may_be_the_next_input(on_cpu):
    floats = ctypes.POINTER(ctypes.c_float)

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(floats), floats)
    def subtract(inputs, out):
        for column in range(2):
            out[column] = inputs[0][column] - inputs[1][column]

    graph = GraphBuilder()
    a, b = graph.input("a", 2), graph.input("b", 2)
    kernels = {"cpu": capsule(subtract, codec_abi.CUSTOM_OP)}
    out = graph.emit(ops.Custom, 2, name="minus", inputs=(a, b), reference=None, kernels=kernels)
    x = np.arange(6).reshape(3, 2)
    with on_cpu(graph.finish(out)) as driver:
        first = driver.forward(blank(3), inputs={"a": 5 * x, "b": 2 * x}).result
        second = driver.run(blank(3), inputs={"a": 10 * x, "b": first}).result
    assert np.array_equal(second, 7 * x)
