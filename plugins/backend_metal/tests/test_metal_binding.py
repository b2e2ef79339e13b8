"""The ctypes binding, against PyObjC's record of Metal and against a fake runtime."""

import contextlib
import ctypes
import gc
import logging
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from bee_backend_metal import framework, machine, objc, preflight, residency
from bee_backend_metal.framework import MetalGpu
from bee_backend_metal.gpu import Buffer
from metal_emulator import selector_table
from metal_emulator.fake_runtime import FakeRuntime

from bee_core import Engine
from bee_core.contracts.errors import DeviceError
from bee_core.testing.tiny_models import write_tiny_model

# PyObjC asks the runtime for the methods of concrete classes, so its table lacks these.
UNRECORDED = {
    *("new", "retain", "release", "respondsToSelector:", "stringWithUTF8String:", "UTF8String"),
    *("localizedDescription", "firstObject", "setLanguageVersion:"),
}


@contextlib.contextmanager
def faked(*failing, **options):
    """A runtime that must end with no violation, and with every object released."""
    fake = FakeRuntime(failing, **options)
    yield fake
    gc.collect()
    assert fake.violations == []
    assert [each.kind for each in fake.objects.values()] == []


def test_prototypes_and_constants_are_those_of_pyobjc():
    table = selector_table.excerpt()
    recorded = {name: entry["encoding"] for name, entry in table["selectors"].items()}
    assert {n: p for n, p in objc.PROTOTYPES.items() if n not in UNRECORDED} == recorded
    for ours, theirs in selector_table.CONSTANTS.items():
        assert getattr(framework, ours) == table["constants"][theirs]
    assert all(name.count(":") == len(p.split()) - 1 for name, p in objc.PROTOTYPES.items())
    assert (ctypes.sizeof(objc.Size), ctypes.sizeof(objc.Range)) == (24, 16)


@pytest.mark.slow
def test_the_excerpt_is_what_the_wheel_says():
    assert selector_table.from_wheel() == selector_table.excerpt()


@pytest.mark.parametrize(
    "options",
    [{}, {"macos": 13}, {"failing": ["newResidencySetWithDescriptor", "newBufferWithBytesNoCopy"]}],
    ids=["macOS 15", "macOS 13", "a virtual machine"],
)
def test_a_model_runs_through_the_binding(emulator, tmp_path, options):
    path = write_tiny_model(tmp_path / "model.gguf")
    with emulator.load(path, ctx_size=256) as engine:
        wanted = engine.logits([5, 6, 7])
    options = dict(options)
    with faked(*options.pop("failing", ()), **options) as fake:
        gpu = MetalGpu(fake.runtime)
        with (
            contextlib.closing(gpu),
            emulator.load(path, emulator.emulated(lambda: gpu), ctx_size=256) as engine,
        ):
            assert np.array_equal(engine.logits([5, 6, 7]), wanted)
            assert "Fake M4" in engine.device
            in_place = [
                each for each in fake.objects.values() if vars(each).get("memory", 0) is None
            ]
            assert len(in_place) == (0 if fake.failing else 15)  # Every matrix but the embedding.
    assert ("requestResidency" in fake.sent) == (not options and not fake.failing)


@pytest.mark.parametrize(
    ("failing", "answers", "message"),
    [
        ("device", {}, "no GPU"),
        ("newCommandQueue", {}, "no command queue"),
        ("newBufferWithLength", {}, "could not allocate"),
        ("", {"maxBufferLength": 1024}, "could not allocate.*--ctx-size"),
        ("newLibraryWithSource", {}, r"rowwise\.metal: 7:1: error: planted"),
        ("newFunctionWithName", {}, "copy_rows"),
        ("newComputePipelineStateWithFunction", {}, "copy_rows.*planted"),
        ("", {"maxTotalThreadsPerThreadgroup": 64}, "copy_rows.*128 threads.*64"),
        ("", {"threadExecutionWidth": 64}, "copy_rows.*groups of 64"),
        ("commandBuffer", {}, "no command buffer"),
        ("computeCommandEncoder", {}, "no command buffer"),
        ("commit", {}, "GPU failed: planted"),
        ("commit", {"fault": "Impacting Interactivity (0000000e)"}, "Interactivity.*Lower -ub"),
        ("", {"supportsFamily": False}, "M1 or later"),
        ("", {}, "copy_rows gave a wrong result"),
    ],
)
def test_each_failure_is_named_and_leaks_nothing(failing, answers, message):
    with (
        faked(failing, executes=False, **answers) as fake,
        pytest.raises(DeviceError, match=message) as caught,
        contextlib.closing(MetalGpu(fake.runtime)) as gpu,
    ):
        gpu.require_apple_silicon()
        preflight.copy_rows(gpu)
    assert "\n" not in str(caught.value)


def test_the_gpu_is_found_without_a_default_device():
    with faked("default device") as fake, contextlib.closing(MetalGpu(fake.runtime)) as gpu:
        assert gpu.name == "Fake M4"


def test_prefill_commits_every_few_dispatches(emulator, tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf")
    with faked(executes=False) as fake, contextlib.closing(MetalGpu(fake.runtime)) as gpu:
        with emulator.load(path, emulator.emulated(lambda: gpu), ctx_size=256) as engine:
            engine.logits([5, 6, 7])
        dispatches = fake.sent.count("dispatchThreadgroups:threadsPerThreadgroup:")
        assert 16 < dispatches <= 4 * fake.sent.count("commandBuffer")


def test_residency_is_renewed_after_work_and_then_lapses(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(residency, "HEARTBEAT_SECONDS", 0.001)
    monkeypatch.setattr(residency, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with faked() as fake, contextlib.closing(MetalGpu(fake.runtime)) as gpu:
        gpu.run([])
        while fake.sent.count("requestResidency") < 4:
            time.sleep(0.001)
        now[0] += residency.KEPT_SECONDS
        before = fake.sent.count("requestResidency")
        time.sleep(0.05)
        assert fake.sent.count("requestResidency") <= before + 1  # One may have been under way.


def test_the_watchdog_is_relaxed_before_the_driver_loads(monkeypatch):
    def refuse(path):
        raise OSError(f"saw {os.environ.get('AGX_RELAX_CDM_CTXSTORE_TIMEOUT')}")

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.raises(DeviceError, match="saw 1"):
        objc.Runtime.system.__wrapped__()


@pytest.mark.parametrize(("answer", "words"), [("1", "arm64 Python"), ("", "Apple silicon")])
def test_rosetta_is_told_from_an_intel_mac(monkeypatch, caplog, answer, words):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(machine.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(machine.subprocess, "getoutput", lambda command: answer)
    with caplog.at_level(logging.WARNING, "bee"):
        probe = machine.probe.__wrapped__()
    assert not probe.available and words in probe.description
    assert ("Rosetta" in caplog.text) == bool(answer)


def test_an_interrupted_encoder_is_ended():
    with faked(executes=False) as fake, contextlib.closing(MetalGpu(fake.runtime)) as gpu:
        with pytest.raises(TypeError):
            gpu.run([None])
        assert "endEncoding" in fake.sent


def test_a_view_keeps_a_freed_buffer_alive():
    with faked() as fake, contextlib.closing(MetalGpu(fake.runtime)) as gpu:
        gpu.allocate([buffer := Buffer(64)])
        handle, view = buffer.handle, buffer.array(np.float32)[4:]
        gpu.free([buffer])
        assert handle in fake.objects and not view.any()
        del view
        assert handle not in fake.objects


def test_the_fake_notices_a_double_release_and_a_missing_pool():
    fake = FakeRuntime()
    device = fake.runtime.call("MTLCreateSystemDefaultDevice")
    for _ in range(2):
        fake.runtime.send(device, "release")
    fake.runtime.string("outside any pool")
    assert ["freed" in fake.violations[0], "leaks" in fake.violations[1]] == [True, True]


@pytest.fixture
def mac(monkeypatch, empty_cache):
    """mac(code) probes as a Mac on which the child process runs that code."""
    monkeypatch.setattr(machine, "is_apple_silicon", lambda: True)
    fake = FakeRuntime()
    monkeypatch.setattr(objc.Runtime, "system", lambda: fake.runtime)

    def probe(code):
        monkeypatch.setattr(preflight, "CHILD", (sys.executable, "-Sc", code))
        return machine.probe.__wrapped__()

    return probe


def test_a_crash_in_the_preflight_is_reported_and_only_a_pass_is_kept(mac, caplog):
    with caplog.at_level(logging.WARNING, "bee"):
        crashed = mac("import os; os.kill(os.getpid(), 9)")
    assert not crashed.available and "died" in crashed.description
    assert "takes the CPU" in caplog.text
    assert mac("import sys; sys.exit('No GPU.')").description == "No GPU."
    passed = mac("pass")
    assert passed.available and passed.free_bytes == 11 << 30
    assert "Fake M4" in passed.description and "has not run on Apple" in passed.description
    assert mac("raise SystemExit(1)").available


@pytest.mark.slow
def test_auto_takes_metal_on_a_mac(emulator, mac, monkeypatch, tmp_path):
    """The installed backend, with nothing replaced above the system's libraries."""
    probe = mac("pass")
    monkeypatch.setattr(machine, "probe", lambda: probe)
    path = write_tiny_model(tmp_path / "model.gguf", layers=1)

    def run(backend):
        with Engine.load(path, backend=backend, ctx_size=256, threads=1) as engine:
            return engine.device, engine.generate("Bees", max_tokens=4, temperature=0).tokens

    assert run("auto") == ("Metal, Fake M4", run("cpu")[1])
    gc.collect()
    fake = objc.Runtime.system().fake
    assert fake.violations == [] and not fake.objects


def test_preflight_passes_on_a_sound_gpu(emulator):
    with faked() as fake, contextlib.closing(MetalGpu(fake.runtime)) as gpu:
        preflight.copy_rows(gpu)
    assert fake.sent.count("dispatchThreadgroups:threadsPerThreadgroup:") == 1


@pytest.mark.skipif(sys.platform == "darwin", reason="this machine has Metal")
def test_the_real_child_says_why_there_is_no_metal(empty_cache):
    with pytest.raises(DeviceError, match="Metal framework did not load"):
        preflight.describe_gpu()
