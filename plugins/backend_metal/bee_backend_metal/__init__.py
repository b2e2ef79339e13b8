"""Bee's backend for Apple silicon. It is verified by emulation and has not run on a Mac."""

from collections.abc import Sequence

import bee_core
from bee_core.contracts import ops
from bee_core.contracts.backend import (
    CACHE_GROUPS,
    PAGE_ACCESS,
    TAPS,
    TREES,
    Backend,
    Device,
    Footprint,
)
from bee_core.contracts.codec import CodecKernels
from bee_core.contracts.options import Option, Settings, choice
from bee_core.contracts.program import Program

from . import fragments, machine
from .sources import WEIGHT_TYPES

BEE_CONTRACT = 2


def _size(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    from .sizing import footprints  # Late: every start of `bee` imports this module.

    return footprints(programs, settings)


def _open(settings: Settings) -> Device:
    from .framework import MetalGpu
    from .objc import Runtime
    from .self_check import CheckedDevice

    return CheckedDevice(METAL, MetalGpu(Runtime.system()), settings)


_OPS = (
    *(ops.Input, ops.Embed, ops.Norm, ops.MatMul, ops.FeedForward, ops.Experts, ops.Tap),
    *(ops.Select, ops.StoreKeys, ops.Attention, ops.DeltaRule, ops.Elementwise),
    *(ops.HadamardTransform, ops.Convolve, ops.Custom, ops.Offload),
)

METAL = Backend(
    name="metal",
    priority=90,
    ops=frozenset(kind.__name__ for kind in _OPS),
    weight_types=WEIGHT_TYPES,
    features=frozenset({TREES, TAPS, CACHE_GROUPS, PAGE_ACCESS, *ops.NEEDS_OF_CONTRACT_2}),
    probe=lambda settings: machine.probe(),
    size=_size,
    open=_open,
    usable_bytes=machine.usual_working_set,
    leaves_to_host=machine.experts_for_host,
)


@bee_core.hookimpl
def bee_backends() -> list[Backend]:
    return [METAL]


@bee_core.hookimpl
def bee_codec_kernels() -> list[CodecKernels]:
    return fragments.kernels()


@bee_core.hookimpl
def bee_options() -> list[Option]:
    experts = "where Metal runs routed experts; auto takes the CPU if they overfill the GPU"
    matvec = "Metal's matmul kernel for decoding; auto times both at a model's first load"
    places, kernels = choice("auto", "gpu", "cpu"), choice("auto", "scalar", "matrix")
    return [
        Option(("--metal-experts",), places, "auto", experts, group="compute"),
        Option(("--metal-matvec",), kernels, "auto", matvec, group="compute"),
    ]
