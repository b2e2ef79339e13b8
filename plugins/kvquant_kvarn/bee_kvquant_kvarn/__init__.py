"""KVarN: uniform codes in variance-balanced tiles, which attention multiplies directly."""

from functools import partial

import bee_core
from bee_core.contracts.codec import Codec, CodecKernels

from . import cpu, cuda, metal
from .format import kvarn_format

BEE_CONTRACT = 2

BITS = (2, 3, 4, 5, 6, 8)
TWO_BITS = "Two bits a value harm small models, above all in keys. Measure it with `bee eval`."


@bee_core.hookimpl
def bee_kv_codecs() -> list[Codec]:
    return [
        Codec(
            f"kvarn{bits}",
            f"rotated and balanced, {bits}.375 bits a value",
            format=partial(kvarn_format, bits, "keys"),
            value_format=partial(kvarn_format, bits, "values"),
            balance_keys=True,
            caution=TWO_BITS if bits == 2 else "",
        )
        for bits in BITS
    ]


@bee_core.hookimpl
def bee_codec_kernels() -> list[CodecKernels]:
    loaders = {"cpu": cpu.load, "cuda": cuda.fragment, "metal": metal.load}
    return [CodecKernels(f"kvarn{bits}", *loader) for bits in BITS for loader in loaders.items()]
