"""Bee's backend for NVIDIA cards. Its kernels are compiled on first use and cached on disk."""

from collections.abc import Sequence

import bee_core
from bee_core.contracts.backend import (
    CACHE_GROUPS,
    PAGE_ACCESS,
    SHARED_PREFILL,
    TAPS,
    TREES,
    Backend,
    Device,
    Footprint,
)
from bee_core.contracts.codec import CodecKernels
from bee_core.contracts.ops import NEEDS_OF_CONTRACT_2, SPLIT_EXPERTS
from bee_core.contracts.options import Settings
from bee_core.contracts.program import Program

from . import cards, fragments
from .formats import FORMATS

BEE_CONTRACT = 2

OPS = (
    *(
        "Attention",
        "Convolve",
        "Custom",
        "DeltaRule",
        "Elementwise",
        "Embed",
        "Experts",
        "FeedBack",
        "FeedForward",
    ),
    *("HadamardTransform", "Input", "MatMul", "Norm", "Offload", "Select", "StoreKeys", "Tap"),
)


def _size(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    from .sizing import footprints  # Late: every start of `bee` imports this module.

    return footprints(programs)


def _open(settings: Settings) -> Device:
    from .device import CudaDevice
    from .gpu import Gpu

    card = cards.choose(settings.get("device"))
    cards.mention_unused(card)
    return CudaDevice(Gpu(card))


CUDA = Backend(
    name="cuda",
    priority=100,
    ops=frozenset(OPS),
    weight_types=frozenset(FORMATS),
    features=frozenset(
        {
            CACHE_GROUPS,
            PAGE_ACCESS,
            SHARED_PREFILL,
            SPLIT_EXPERTS,
            TAPS,
            TREES,
            *NEEDS_OF_CONTRACT_2,
        }
    ),
    probe=cards.probe,
    size=_size,
    open=_open,
    discrete=True,
    usable_bytes=lambda total: max(0, total - cards.CONTEXT_BYTES),
)


@bee_core.hookimpl
def bee_backends() -> list[Backend]:
    return [CUDA]


@bee_core.hookimpl
def bee_codec_kernels() -> list[CodecKernels]:
    return fragments.kernels()
