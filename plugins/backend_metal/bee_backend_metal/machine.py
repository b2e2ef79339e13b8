"""Whether this machine has a GPU that the backend can use, and how much memory that may take."""

from __future__ import annotations

import functools
import platform
import subprocess
import sys

import psutil

from bee_core.contracts import ops
from bee_core.contracts.backend import Probe
from bee_core.contracts.errors import DeviceError
from bee_core.contracts.options import Settings
from bee_core.logs import get_logger

log = get_logger("metal")

# Of the working set. The rest is for the other weights and the cache. The choice rests on the
# experts alone, so that it is the same for every context size.
EXPERTS_SHARE = 0.75

UNPROVEN = (
    "Metal is verified by emulation and has not run on Apple hardware. On a Mac, "
    "`bee bench --backend metal -m MODEL` checks it and times it."
)
ROSETTA = (
    "This Python is built for Intel and runs under Rosetta, so Bee can use neither the GPU nor "
    "its NEON kernels. Install an arm64 Python, and then Bee again."
)


def usual_working_set(total: int) -> int:
    """What macOS lets the GPU wire of so much memory. Recent releases allow a little more."""
    return total * 2 // 3 if total <= 32 << 30 else total * 3 // 4


def working_set(settings: Settings) -> int:
    """Of the Mac that `bee plan --memory` names, or else of this machine."""
    if total := settings.get("memory"):
        return usual_working_set(total)
    return probe().free_bytes or usual_working_set(psutil.virtual_memory().total)


def experts_for_host(graph: ops.Graph, settings: Settings) -> list[ops.Op]:
    """Metal wires a whole bank of experts. The CPU reads only the chosen ones, from the file."""
    layers: list[ops.Op] = [op for op in graph.ops if isinstance(op, ops.Experts)]
    banks = sum(each.nbytes for op in layers for each in op.weights() if len(each.shape) == 3)
    where = settings["metal_experts"]
    if where == "auto" and layers and banks > EXPERTS_SHARE * working_set(settings):
        where = "cpu"
    return layers if where == "cpu" else []


@functools.cache
def probe() -> Probe:
    if is_translated():
        log.warning(ROSETTA)
        return Probe(ROSETTA, available=False)
    if not is_apple_silicon():
        return Probe(f"It needs a Mac with Apple silicon. {UNPROVEN}", False)
    from . import preflight

    try:
        name, limit = preflight.describe_gpu()
    except DeviceError as fault:
        # Whoever has such a Mac expects its GPU, and must hear why it goes unused.
        log.warning(f"Metal cannot be used, so --backend auto takes the CPU. {fault}")
        return Probe(str(fault), available=False)
    return Probe(f"{name}. {UNPROVEN}", available=True, free_bytes=limit)


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def is_translated() -> bool:
    if sys.platform != "darwin" or is_apple_silicon():
        return False
    return subprocess.getoutput("/usr/sbin/sysctl -in sysctl.proc_translated") == "1"
