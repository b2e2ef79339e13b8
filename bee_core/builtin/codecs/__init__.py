"""The built-in cache types: f16, and the others that llama.cpp offers."""

from functools import partial

from ...contracts.codec import Codec, CodecKernels, PageFormat
from ...hookspecs import hookimpl
from .blocks import LEVELS, BlockFormat, block_format
from .f16 import F16, F16_KERNELS
from .floats import BF16Format, F32Format

BLOCK_SUMMARIES = {
    "q8_0": "rotated, 8.5 bits a value",
    "q5_1": "rotated, 6 bits a value",
    "q5_0": "rotated, 5.5 bits a value",
    "q4_1": "rotated, 5 bits a value",
    "q4_0": "rotated, 4.5 bits a value",
    "iq4_nl": "rotated, with uneven levels, 4.5 bits a value",
}
CODECS = [
    Codec(
        "f32",
        "32 bits a value; no more exact than f16",
        F32Format,
        caution="f32 gains nothing over f16, because every value is first rounded to float16.",
    ),
    Codec("bf16", "16 bits a value; less exact than f16", BF16Format),
    *(
        Codec(name, summary, partial(block_format, name), balance_keys=True)
        for name, summary in BLOCK_SUMMARIES.items()
    ),
]


@hookimpl
def bee_kv_codecs() -> list[Codec]:
    return [F16, *CODECS]


@hookimpl
def bee_codec_kernels() -> list[CodecKernels]:
    return [F16_KERNELS, *(CodecKernels(codec.name, "cpu", _load_cpu_kernels) for codec in CODECS)]


def _load_cpu_kernels(page_format: PageFormat) -> object:
    from . import _kernels  # Late: a run with the default cache needs none of them.

    if isinstance(page_format, BlockFormat):
        return _kernels.kernels("blocks", _kernels.block_context(LEVELS[page_format.name]))
    return _kernels.kernels("f32" if isinstance(page_format, F32Format) else "bf16")
