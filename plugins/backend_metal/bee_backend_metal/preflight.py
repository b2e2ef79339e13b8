"""The first use of Metal on a machine happens in a child process.

A fault in a ctypes binding ends the process, and could not be reported or fallen back from.
"""

from __future__ import annotations

import contextlib
import mmap
import platform
import subprocess
import sys

import numpy as np

from bee_core.contracts.errors import DeviceError

from . import check_cache
from .framework import MetalGpu
from .gpu import Buffer, Gpu, Launch, groups
from .lowering.rowwise import GROUP_COLUMNS, LIBRARY, THREADS
from .objc import Runtime

CHILD = (sys.executable, "-P", "-m", __name__)
PATIENCE = 120  # Seconds. Apple's compiler can be slow to start.


def describe_gpu() -> tuple[str, int]:
    """The GPU's name and working set. Raises DeviceError if it cannot be used."""
    subject = f"preflight: {platform.platform()} {sys.version}"
    if check_cache.read(subject) is None:
        _try_in_child()
        check_cache.write(subject, "passed")
    with contextlib.closing(MetalGpu(Runtime.system())) as gpu:
        gpu.require_apple_silicon()
        return gpu.name, gpu.working_set


def _try_in_child() -> None:
    try:
        child = subprocess.run(
            CHILD, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as fault:
        raise DeviceError(f"A trial of Metal did not finish: {fault}.") from None
    if child.returncode:
        said = child.stderr.strip().splitlines()
        raise DeviceError(said[-1] if said else f"A trial of Metal died ({child.returncode}).")


def copy_rows(gpu: Gpu) -> None:
    """Copy some rows on the GPU, which takes every call of the binding that a model needs."""
    values = np.arange(gpu.page_bytes // 2, dtype=np.float32)
    x, wrapped, out = (Buffer(values.nbytes) for _ in range(3))
    width = len(values) // 2
    try:
        gpu.allocate([x, out])
        x.write(values)
        pages = np.frombuffer(mmap.mmap(-1, values.nbytes), np.uint8)
        pages[:] = x.array(np.uint8)
        gpu.wrap(wrapped, pages)
        launch = Launch(
            *(LIBRARY, "copy_rows", (2, groups(width, GROUP_COLUMNS), 1), THREADS),
            {"width": width, "x_width": width, "x_column": 0}
            | {"out_width": width, "out_column": 0, "picks": False},
            {"x": wrapped if wrapped.handle else x, "wanted": None, "out": out},
        )
        gpu.run([gpu.prepare(launch)])
        gpu.wait()
        is_right = np.array_equal(out.array(np.float32), values)
    finally:
        gpu.free([x, wrapped, out])
    if not is_right:
        raise DeviceError("The Metal kernel copy_rows gave a wrong result.")


# The kernel needs no M1, so `python -m` of this module tests the binding on a virtual Mac too.
if __name__ == "__main__":
    try:
        with contextlib.closing(MetalGpu(Runtime.system())) as system_gpu:
            copy_rows(system_gpu)
            print(f"{system_gpu.name} ran a kernel.")
    except DeviceError as error:
        sys.exit(str(error))
