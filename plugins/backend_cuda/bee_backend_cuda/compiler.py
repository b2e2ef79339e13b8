"""Compile modules with NVRTC, and keep the results on disk by a digest of all that went in."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

from bee_core import BeeError, progress
from bee_core.contracts.errors import DeviceError
from bee_core.files import cache_folder, read_checked, write_checked

from .launches import Module

# Without contraction, the variants of a kernel cannot round differently.
OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


@functools.cache
def sources() -> dict[str, str]:
    folder = files(__package__) / "kernels"
    return {file.name: file.read_text() for file in sorted(folder.iterdir(), key=str)}


class Compiler:
    def __init__(self, architecture: int) -> None:
        from cupy_backends.cuda.libs import nvrtc

        self._nvrtc = nvrtc
        # The driver translates PTX for a card that is newer than this NVRTC.
        self.architecture: int = max(a for a in nvrtc.getSupportedArchs() if a <= architecture)
        self._machine_code = self.architecture == architecture
        self.target = f"{'sm' if self._machine_code else 'compute'}_{self.architecture}"
        if self.target == "sm_90":
            self.target += "a"  # With the instructions that later cards lack.
        everything = (nvrtc.getVersion(), self.target, OPTIONS, sources())
        self._digest = hashlib.sha256(repr(everything).encode())

    def images(self, modules: Iterable[Module]) -> dict[Module, bytes]:
        """Each module's code, from the disk or compiled on all cores."""
        found = {module: read_checked(self._path(module)) for module in modules}
        if missing := [module for module, image in found.items() if not image]:
            with (
                progress.bar("Compiling CUDA kernels, once", len(missing)) as advance,
                ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool,
            ):
                for module, image in zip(missing, pool.map(self.compile, missing), strict=True):
                    with contextlib.suppress(
                        BeeError
                    ):  # Without a cache, a start only takes longer.
                        write_checked(self._path(module), image)
                    found[module] = image
                    advance(1)
        return found

    def compile(self, module: Module) -> bytes:
        nvrtc, headers = self._nvrtc, sources() | dict(module.headers)
        defines = [f"-D{name}={value}" for name, value in module.defines]
        program = nvrtc.createProgram(
            headers[module.file],
            module.file,
            [text.encode() for text in headers.values()],
            [name.encode() for name in headers],
        )
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"-arch={self.target}", *defines])
            image: bytes = (nvrtc.getCUBIN if self._machine_code else nvrtc.getPTX)(program)
            return image + b"\0"  # CuPy drops the last byte, as if it ended a string.
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program).strip().splitlines() or [str(error)]
            first = next((line for line in log if "error" in line), log[0])
            raise DeviceError(
                f"NVRTC cannot compile {module.file} for {self.target}: {first}. "
                "Try another cache type, or --backend cpu."
            ) from error
        finally:
            nvrtc.destroyProgram(program)

    def _path(self, module: Module) -> Path:
        digest = self._digest.copy()
        digest.update(repr(module).encode())
        return cache_folder() / "cuda" / f"{Path(module.file).stem}-{digest.hexdigest()[:32]}.bin"
