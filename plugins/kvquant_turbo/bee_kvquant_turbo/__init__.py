"""TurboQuant and TCQ: caches of 2 to 4 bits a value, which attention reads without expanding."""

from functools import partial

import bee_core
from bee_core.contracts.codec import Codec, CodecKernels

from . import cpu, cuda, metal
from .format import turbo_format

BEE_CONTRACT = 1

TWO_BITS = "Two bits a value harm small models, above all in keys. Measure it with `bee eval`."
SUMMARIES = {
    "turbo4": "rotated, 4.125 bits a value",
    "turbo3_tcq": "rotated and trellis-coded, 3.25 bits a value",
    "turbo3": "rotated, 3.125 bits a value",
    "turbo2_tcq": "rotated and trellis-coded, 2.25 bits a value",
    "turbo2": "rotated, 2.125 bits a value",
}


@bee_core.hookimpl
def bee_kv_codecs() -> list[Codec]:
    return [
        Codec(
            name,
            summary,
            format=partial(turbo_format, name),
            balance_keys=True,
            caution=TWO_BITS if name.startswith("turbo2") else "",
        )
        for name, summary in SUMMARIES.items()
    ]


@bee_core.hookimpl
def bee_codec_kernels() -> list[CodecKernels]:
    on_cpu = [CodecKernels(name, "cpu", cpu.load) for name in SUMMARIES]
    return [*on_cpu, *cuda.kernels(), *metal.kernels()]
