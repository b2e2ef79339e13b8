"""Build and run C test drivers for instruction sets that this machine may lack.

NEON is cross-compiled and run under qemu-user. AVX-512 is built through SIMDe with `BEE_SIMDE`
defined: a source file then includes <simde/x86/avx512.h> in place of <immintrin.h>, keeps the
intrinsics' usual names, and leaves its target pragma out.
"""

from __future__ import annotations

import platform
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import attrs

# The flags that decide the arithmetic are those of setup.py.
FLAGS = ("-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv")


class EmulationError(RuntimeError):
    """A driver did not compile, or failed when run."""


def _execute(command: list[str], given: bytes = b"") -> bytes:
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace")[-4000:]
        raise EmulationError(f"{command[0]} ended with status {done.returncode}:\n{complaint}")
    return done.stdout


@attrs.frozen
class Executable:
    command: tuple[str, ...]

    def run(self, *arguments: object, given: bytes = b"") -> bytes:
        """The standard output of one run, with `given` as its standard input."""
        return _execute([*self.command, *map(str, arguments)], given)


@attrs.frozen
class Emulator:
    compiler: str
    flags: tuple[str, ...]
    packages: str  # Debian's.
    launcher: tuple[str, ...] = ()
    header: str = "stdint.h"  # One that the compiler must find.
    hosts: tuple[str, ...] = ()  # The only architectures on which it works, if not on all.

    def missing(self) -> str | None:
        """Why this emulator cannot run here, as a reason to skip a test; None if it can."""
        if self.hosts and platform.machine() not in self.hosts:
            return f"this emulation needs a machine of the kind {self.hosts[0]}"
        advice = f"emulation needs the packages {self.packages}"
        if not all(map(shutil.which, (self.compiler, *self.launcher[:1]))):
            return advice
        try:
            _execute([self.compiler, "-E", "-x", "c", "-"], f"#include <{self.header}>".encode())
        except EmulationError:
            return advice
        return None

    def build(
        self,
        sources: Iterable[Path],
        folder: Path,
        *,
        include: Iterable[Path] = (),
        flags: Iterable[str] = ("-O1",),
    ) -> Executable:
        """Compile and link `sources`, one of which has `main`, into `folder`."""
        program = str(folder / "driver")
        options = [*FLAGS, *self.flags, *flags, *(f"-I{path}" for path in include)]
        _execute([self.compiler, *options, *map(str, sources), "-o", program, "-lm"])
        return Executable((*self.launcher, program))


EMULATORS = {
    "neon": Emulator(
        compiler="aarch64-linux-gnu-gcc",
        flags=("-static", "-pthread"),
        packages="gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
        launcher=("qemu-aarch64", "-cpu", "max"),
    ),
    "avx512": Emulator(
        compiler="cc",
        flags=(
            *("-DBEE_SIMDE", "-DSIMDE_ENABLE_NATIVE_ALIASES"),
            *("-mavx2", "-mfma", "-mf16c", "-pthread", "-Wno-psabi"),
        ),
        packages="gcc and libsimde-dev",
        header="simde/x86/avx512/dpbusd.h",
        hosts=("x86_64",),
    ),
}
