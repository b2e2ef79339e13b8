"""The Metal backend on Linux: the same kernel text and host code, on an emulated GPU or a card."""

import attrs
from bee_backend_metal import METAL
from bee_backend_metal.device import MetalDevice
from bee_backend_metal.self_check import CheckedDevice

from bee_core import Engine
from bee_core.contracts.backend import Probe
from bee_core.plugins.registry import Registry

from . import nvidia_gpu
from .compiler import missing
from .gpu import EmulatedGpu

__all__ = ["REFUSED", "EmulatedGpu", "emulated", "load", "missing", "on_nvidia"]

# The only conformance checks that the backend may skip.
REFUSED = (
    "pages/reference-codec",
    "delta-rule/odd-sizes",
    "invariance/prefill",
    "invariance/prompts",
)


def emulated(new_gpu=EmulatedGpu, *, self_check=False, missing=missing):
    """The backend "metal", on the GPU that `new_gpu` gives, unless `missing` says why not."""

    def probe(settings):
        return Probe(missing() or "the emulator", available=not missing())

    def open_device(settings):
        if self_check:
            return CheckedDevice(METAL, new_gpu(), settings)
        return MetalDevice(new_gpu(), settings)

    return attrs.evolve(METAL, probe=probe, open=open_device)


def on_nvidia(matvec):
    """The backend "metal" on an NVIDIA card, decoding with the "scalar" or the "matrix" kernel."""
    backend = emulated(nvidia_gpu.NvidiaGpu, missing=nvidia_gpu.missing)

    def open_device(settings):
        return backend.open(settings.replace(metal_matvec=matvec))

    return attrs.evolve(backend, open=open_device)


def load(model, metal=None, **options):
    """An engine in which "metal" is emulated, and is the default."""
    registry = Registry.discover()
    registry.backends["metal"] = metal or emulated()
    registry.backends.pop("cuda", None)
    return Engine(
        registry.settings(**{"model": str(model), "backend": "metal"} | options), registry
    )
