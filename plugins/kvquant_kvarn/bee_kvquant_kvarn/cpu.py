"""The KVarN types on Bee's CPU backend. The kernels are in native/."""

import numpy as np

from bee_core.builtin.cpu.codec_abi import PageKernels
from bee_core.contracts.codec import PageFormat

from . import _cpu
from .format import KvarnFormat


def load(page_format: PageFormat) -> dict[str, PageKernels]:
    assert isinstance(page_format, KvarnFormat)
    return _cpu.kernels(np.int32(page_format.bits).tobytes())
