"""A stand-in for `Gpu` that builds the kernels with g++ and runs them on the CPU.

It finds faults of indexing and of host logic where there is no card. It says nothing of races.
"""

import ctypes
import functools
import hashlib
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import attrs
import numpy as np
from bee_backend_cuda import CUDA
from bee_backend_cuda.cards import Card
from bee_backend_cuda.compiler import sources
from bee_backend_cuda.device import CudaDevice
from bee_backend_cuda.launches import Gemm, Parameters
from bee_backend_cuda.varying import Resolved

from bee_core.contracts.backend import Probe
from bee_core.files import cache_folder

HERE = Path(__file__).parent
FLAGS = "-std=c++20 -O1 -mf16c -shared -fPIC -w -fno-strict-aliasing -fno-gnu-unique -x c++"
FAULTS = {1: "got parameters of the wrong size", 2: "has lanes that wait for others in vain"}


def missing():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the CUDA emulator runs only on x86-64 Linux"
    if not shutil.which("g++"):
        return "the CUDA emulator needs g++"
    version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True).stdout
    return "" if int(version.split(".")[0]) >= 12 else "the CUDA emulator needs g++ 12 or later"


@functools.cache
def build(module):
    stand_ins = {name: (HERE / name).read_text() for name in ("ptx.cuh", "threads.h")}
    available, files, wanted = sources() | dict(module.headers) | stand_ins, {}, [module.file]
    while wanted:
        name = wanted.pop()
        files[name] = available[name]
        wanted += [n for n in re.findall(r'#include "(.*)"', files[name]) if n not in files]
    kernels = re.findall(
        r"^KERNEL void(?: __launch_bounds__\(.*?\))?\s+(\w+)", files[module.file], re.M
    )
    files[module.file] += "".join(f"EXPORT({kernel})\n" for kernel in kernels)
    digest = hashlib.sha256(repr((files, module.defines)).encode()).hexdigest()[:32]
    library = cache_folder() / "cuda-emulator" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            defines = [f"-D{name}={value}" for name, value in module.defines]
            command = ["g++", *FLAGS.split(), *defines, module.file, "-o", "built"]
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "built").replace(library)
    return ctypes.CDLL(str(library))


def view(address, dtype, *shape):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(shape)


@attrs.frozen
class Recording:
    tasks: list
    sizes: Resolved

    def __call__(self):
        for task in self.tasks:
            task(self.sizes)

    def close(self):
        pass


class EmulatedGpu:
    def __init__(self):
        self.card = Card(0, "Emulated", 80, multiprocessors=4, shared_bytes=99 * 1024)
        self.allocations = {}

    def allocate(self, nbytes):
        array = np.zeros(nbytes, np.uint8)
        self.allocations[array.ctypes.data] = array
        return array.ctypes.data

    def free(self, address):
        del self.allocations[address]

    def allocate_mapped(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    copy_aside = copy

    def copy_lines(self, target, source, nbytes, lines):
        for line in range(lines):
            self.copy(target[0] + line * target[1], source[0] + line * source[1], nbytes)

    def upload(self, address, array):
        view(address, array.dtype, *array.shape)[...] = array

    def prepare(self, work):
        return functools.partial(self._gemm if isinstance(work, Gemm) else self._launch, work)

    def run(self, work):
        self.prepare(work)(Resolved())

    def record(self, tasks, sizes):
        return Recording(list(tasks), sizes)

    def waiter(self, sleeps):
        return self._nothing

    def _nothing(self, *_):
        pass

    enter = wait = load = close = free_mapped = _nothing

    def _launch(self, launch, sizes):
        grid = (*map(sizes.of, launch.grid), 1, 1)[:3]
        if not all(grid):
            return
        threads, shared_bytes = sizes.of(launch.threads), sizes.of(launch.shared_bytes)
        assert min(grid) > 0 and max(grid[1:]) < 2**16 and threads % 32 == 0, launch
        assert shared_bytes <= self.card.shared_bytes, launch
        parameters = Parameters(launch.arguments)
        parameters.pack(sizes)
        geometry = (ctypes.c_uint * 6)(*grid, threads, shared_bytes, len(parameters.packed))
        kernel = getattr(build(sizes.of(launch.module)), f"launch_{launch.kernel}")
        fault = kernel(geometry, parameters.packed)
        assert not fault, f"{launch.kernel} {FAULTS[fault]}"

    def _gemm(self, gemm, sizes):
        weights = view(gemm.weights.address, np.float16, gemm.outputs, gemm.columns)
        x = view(gemm.x.address, np.float16, sizes.of(gemm.rows), gemm.columns).astype(np.float32)
        for row, values in enumerate(gemm.scale * x @ weights.astype(np.float32).T):
            self.upload(gemm.out.address + 4 * row * gemm.pitch, values)


EMULATED = attrs.evolve(
    CUDA,
    probe=lambda settings: Probe("Emulated", True, 2**34),
    open=lambda settings: CudaDevice(EmulatedGpu()),
)
