"""The CPU backend. docs/cpu.md says how it works."""

from collections.abc import Sequence

from ...contracts import ops
from ...contracts.backend import (
    CACHE_GROUPS,
    EXACT_PREFILL,
    PAGE_ACCESS,
    REFERENCE_CODECS,
    SHARED_PREFILL,
    TAPS,
    TREES,
    Backend,
    Device,
    Footprint,
    Probe,
)
from ...contracts.options import Option, Settings, choice, switch
from ...contracts.program import Program
from ...hookspecs import hookimpl
from .codec_abi import ISAS

# The rest is imported late, so that a codec plugin can import codec_abi for next to nothing.


def _probe(settings: Settings) -> Probe:
    from .processor import Processor

    return Probe(Processor.choose(settings).description, available=True)


def _size(programs: Sequence[Program], settings: Settings) -> list[Footprint]:
    from .sizing import footprints

    return footprints(programs, settings)


def _open(settings: Settings) -> Device:
    from .device import CpuDevice

    return CpuDevice(settings)


@hookimpl
def bee_backends() -> list[Backend]:
    from ._weights import WEIGHT_TYPES

    kinds = (
        *(ops.Input, ops.Embed, ops.Norm, ops.Elementwise, ops.HadamardTransform, ops.Custom),
        *(ops.MatMul, ops.FeedForward, ops.Experts, ops.Convolve, ops.Tap, ops.Select),
        *(ops.StoreKeys, ops.Attention, ops.DeltaRule),
    )
    features = {
        TREES,
        TAPS,
        EXACT_PREFILL,
        SHARED_PREFILL,
        PAGE_ACCESS,
        REFERENCE_CODECS,
        CACHE_GROUPS,
        ops.SPLIT_EXPERTS,
    }
    backend = Backend(
        name="cpu",
        priority=0,
        ops=frozenset(kind.__name__ for kind in kinds),
        weight_types=WEIGHT_TYPES,
        features=ops.NEEDS_OF_CONTRACT_2 | features,
        probe=_probe,
        size=_size,
        open=_open,
    )
    return [backend]


@hookimpl
def bee_options() -> list[Option]:
    isa_help = "instruction set of the CPU's kernels; auto takes the best there is"
    profile_help = "log where the CPU backend spent its time, when the model closes"
    repack_help = "copy experts into the faster layout, where all of them fit in memory"
    return [
        Option(("--cpu-isa",), choice("auto", *ISAS), "auto", isa_help, group="compute"),
        Option(("--cpu-profile",), switch, False, profile_help, group="compute"),
        Option(
            ("--repack",),
            switch,
            True,
            repack_help,
            group="compute",
            negations=("--no-repack", "-nr"),
        ),
    ]
