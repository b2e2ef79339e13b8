"""The fake Objective-C runtime with an NVIDIA card behind it, so that the binding runs too.

The binding hands out plain pointers, whose use cannot be seen. So a dispatch copies all its
buffers to the card and its results back, which suits only tiny models.
"""

import ctypes

import numpy as np

from .cuda_driver import card
from .fake_runtime import FakeRuntime
from .nvidia_gpu import Mirror, NvidiaKernel


class NvidiaRuntime(FakeRuntime):
    kernel_type = NvidiaKernel

    def execute(self, kernel, inline, bound, sizes):
        mirrors = {buffer.address: Mirror(_contents(buffer)) for buffer, _ in bound}
        kernel.bind(inline, [(mirrors[buffer.address], at) for buffer, at in bound], *sizes)()
        card().synchronize()
        for mirror in mirrors.values():
            mirror.update_host()
            mirror.free()


def _contents(buffer):
    return np.frombuffer((ctypes.c_uint8 * buffer.length).from_address(buffer.start), np.uint8)
