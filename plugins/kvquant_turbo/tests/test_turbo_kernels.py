from pathlib import Path

import bee_kvquant_turbo
import pytest
from bee_kvquant_turbo import SUMMARIES, cpu
from bee_kvquant_turbo.format import turbo_format

from bee_core.builtin.cpu._weights import available_isas
from bee_core.testing import page_kernels
from bee_core.testing.emulation import EMULATORS

NATIVE = Path(bee_kvquant_turbo.__file__).parent / "native"
ROUNDING = 1 / 63


@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
@pytest.mark.parametrize("name", SUMMARIES)
def test_kernels_of_this_machine(name, head_dim):
    page_format = turbo_format(name, head_dim)
    kernels = cpu.load(page_format)
    for isa in available_isas()[: None if head_dim <= 128 else 1]:
        run = page_kernels.native(kernels[isa], page_format)
        page_kernels.check_kernels(run, page_format, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("isa", EMULATORS)
def test_emulated_kernels(isa, tmp_path):
    if reason := EMULATORS[isa].missing():
        pytest.skip(reason)
    flags = ["-O1", "-include", "turbo.h", f"-DTABLE=turbo_{isa}", "-DPREPARED=turbo_query"]
    sources = [page_kernels.DRIVER, NATIVE / f"{isa}.c"]
    driver = EMULATORS[isa].build(sources, tmp_path, include=[NATIVE], flags=flags)
    for name in SUMMARIES:
        for head_dim in (64, 256):
            page_format = turbo_format(name, head_dim)
            run = page_kernels.emulated(driver, cpu.load(page_format)["portable"].context)
            page_kernels.check_kernels(run, page_format, ROUNDING)
