"""The f16 cache type: a page holds exactly what the window held."""

import numpy as np

from ...contracts.codec import Codec, CodecKernels
from ..cpu.codec_abi import WindowCopy
from .floats import FloatFormat


class F16Format(FloatFormat):
    stored = np.float16


F16 = Codec("f16", "16 bits a value; exact", F16Format)
F16_KERNELS = CodecKernels("f16", "cpu", lambda page_format: WindowCopy())
