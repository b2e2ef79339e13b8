"""The kernels that `--cpu-isa auto` passes over, and those that this machine lacks."""

from pathlib import Path

import pytest

from bee_core import ConfigError
from bee_core.builtin import cpu
from bee_core.builtin.cpu._weights import available_isas
from bee_core.builtin.cpu.codec_abi import ISAS
from bee_core.testing.conformance import backend_checks, select
from bee_core.testing.emulation import EMULATORS

HERE = Path(__file__).parent
NATIVE = Path(cpu.__file__).parent / "native"
GROUPS = ("ops/", "attention/", "rope/", "pages/reference-codec", "delta-rule/", "invariance/trees")


@pytest.mark.parametrize("isa", available_isas()[1:])
def test_conformance(isa):
    checks = select(backend_checks("cpu", threads=1, cpu_isa=isa), *GROUPS)
    outcomes = [check.outcome() for check in checks]
    assert len(outcomes) > 30
    others = [(each.name, each.status) for each in outcomes if each.status != "passed"]
    assert others == [("cpu/ops/offload", "skipped")]  # The CPU is the host.


def test_a_missing_instruction_set_is_refused(load):
    missing = next(isa for isa in ISAS if isa not in available_isas())
    with pytest.raises(ConfigError, match=f"{missing}.*--cpu-isa auto"):
        load(cpu_isa=missing)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["neon", "avx512"])
def test_emulated_float_kernels(isa, tmp_path):
    emulator = EMULATORS[isa]
    if reason := emulator.missing():
        pytest.skip(reason)
    kernels = [NATIVE / "runtime" / "floats" / f"{name}.c" for name in (isa, "portable")]
    sources = [HERE / "compare_floats.c", *kernels]
    flags = ["-O1", f"-DSUBJECT=bee_floats_{isa}", "-include", str(HERE / "simde_halves.h")]
    report = emulator.build(sources, tmp_path, include=[NATIVE], flags=flags).run()
    assert int(report) > 1000  # Comparisons made. It fails at the first that is off.
