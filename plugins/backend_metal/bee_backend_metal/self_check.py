"""Before a program first runs on a machine, each kernel that it uses is held to the reference."""

from __future__ import annotations

import functools

import attrs

from bee_core.contracts.backend import Backend, Probe
from bee_core.contracts.errors import DeviceError
from bee_core.contracts.options import Settings
from bee_core.contracts.program import Program
from bee_core.logs import get_logger
from bee_core.testing.conformance import Check, program_checks, select

from . import check_cache, tuning
from .device import MetalDevice
from .gpu import Gpu
from .runner import MetalRunner

log = get_logger("metal")


class CheckedDevice(MetalDevice):
    """The device that the backend opens. It owns its GPU."""

    def __init__(self, backend: Backend, gpu: Gpu, settings: Settings) -> None:
        super().__init__(gpu, settings)
        self._matvec = settings["metal_matvec"]
        self._unchecked = attrs.evolve(
            backend,
            probe=lambda settings: Probe(gpu.name, available=True),
            open=functools.partial(MetalDevice, gpu),
        )

    def load(self, program: Program) -> MetalRunner:
        self._check(program, "matrix" if self._matvec == "matrix" else "scalar")
        if self._matvec == "auto":
            self.on_matrices = frozenset(
                kind for kind in tuning.weight_types(program) if self._matrices_pay(program, kind)
            )
        return super().load(program)

    def close(self) -> None:
        super().close()
        self._gpu.close()

    def _matrices_pay(self, program: Program, kind: str) -> bool:
        try:
            self._check(program, "matrix", f"weights/{kind}")
        except DeviceError as fault:
            log.warning(f"{kind} weights take the scalar kernel. {fault}")
            return False
        timing = tuning.timing(self._gpu, program, kind)
        verifies = program.limits.draft_rows > 1
        if verifies and not timing.matrices_win and timing.verify_gain > timing.plain_cost:
            log.info(
                f"With --metal-matvec matrix, {kind} weights verify drafts "
                f"{timing.verify_gain:.1f} times as fast, and a plain step takes "
                f"{timing.plain_cost:.1f} times as long."
            )
        return timing.matrices_win

    def _check(self, program: Program, matvec: str, *only: str) -> None:
        checks = select(program_checks(self._unchecked, program, metal_matvec=matvec), *only)
        subjects = {self._subject(check, program, matvec): check for check in checks}
        new = {key: check for key, check in subjects.items() if check_cache.read(key) is None}
        if new and not only:
            log.info("Checking Metal's kernels against their references, once for this machine.")
        for subject, check in new.items():
            if (outcome := check.outcome()).status != "passed":
                raise DeviceError(
                    f"The check {check.name} failed on {self._gpu.name}: "
                    f"{outcome.detail.rstrip('.')}. Please report it; --backend cpu needs no GPU."
                )
            check_cache.write(subject, "passed")

    def _subject(self, check: Check, program: Program, matvec: str) -> str:
        """With the codecs' source, which is not this package's."""
        groups = program.cache_groups() if "/pages/" in check.name else ()
        sources = [(group.keys.kernels, group.values.kernels) for group in groups]
        return f"{self._gpu.identity} {check.name} {matvec} {sources}"
