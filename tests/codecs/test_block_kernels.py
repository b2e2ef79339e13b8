from pathlib import Path

import pytest

from bee_core.builtin import codecs
from bee_core.builtin.codecs import _kernels
from bee_core.builtin.codecs.blocks import LEVELS, block_format
from bee_core.builtin.cpu._weights import available_isas
from bee_core.testing import page_kernels
from bee_core.testing.emulation import EMULATORS

NATIVE = Path(codecs.__file__).parent / "native" / "kernels"


@pytest.mark.parametrize("head_dim", [32, 96, 256])
@pytest.mark.parametrize("name", LEVELS)
def test_kernels_of_this_machine(name, head_dim):
    page_format = block_format(name, head_dim)
    kernels = _kernels.kernels("blocks", _kernels.block_context(LEVELS[name]))
    for isa in kernels.keys() & set(available_isas()):
        run = page_kernels.native(kernels[isa], page_format)
        page_kernels.check_kernels(run, page_format, rounding=0)


@pytest.mark.slow
def test_emulated_neon_kernels(tmp_path):
    if reason := EMULATORS["neon"].missing():
        pytest.skip(reason)
    flags = ["-O1", "-include", "codecs.h", "-DTABLE=bee_codecs_neon.blocks"]
    sources = [page_kernels.DRIVER, NATIVE / "neon.c"]
    driver = EMULATORS["neon"].build(sources, tmp_path, include=[NATIVE], flags=flags)
    for name, levels in LEVELS.items():
        run = page_kernels.emulated(driver, _kernels.block_context(levels))
        page_kernels.check_kernels(run, block_format(name, 64), rounding=0)
