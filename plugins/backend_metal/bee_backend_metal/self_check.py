"""Before a program first runs on a machine, each kernel that it uses is held to the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.backend import Backend, Probe
from bee_core.contracts.errors import DeviceError
from bee_core.contracts.options import Settings
from bee_core.contracts.program import PagedCache, Program
from bee_core.devices.shapes import delta_sizes
from bee_core.logs import get_logger

from . import check_cache, host_experts
from .device import MetalDevice
from .gpu import Gpu
from .runner import MetalRunner

if TYPE_CHECKING:
    from bee_core.testing.conformance.subject import Subject

log = get_logger("metal")


class Trial(NamedTuple):
    kernels: str  # For the user.
    check: str  # A function of this module's `_checks`.
    arguments: tuple[Any, ...] = ()
    source: str = ""  # What the kernels' text holds that is not this package's.


def trials(program: Program, settings: Settings) -> Iterator[Trial]:
    """With repeats. Sizes that are arguments, not part of a kernel's text, are the check's own."""
    yield Trial("norm_rows and copy_rows", "rows")
    on_host = host_experts.plan(program, settings)
    for op in program.ops():
        if isinstance(op, ops.StoreKeys):
            yield from _cache_trials(program, op.head_dim)
        elif isinstance(op, ops.DeltaRule):
            yield Trial("convolve, recur and gate_heads", "delta_rule", (delta_sizes(op),))
        elif not (on_host and isinstance(op, ops.Experts)):
            for kind in sorted({each.type for each in op.weights() if len(each.shape) > 1}):
                yield Trial(f"matvec, matmul and embed for {kind}", "weights", (kind,))
            if isinstance(op, ops.FeedForward):
                activation = op.mlp.activation
                yield Trial(f"matvec and matmul with {activation}", "mlp", (activation,))
            if isinstance(op, ops.Experts):
                yield Trial("route, gather and blend", "experts")


def _cache_trials(program: Program, head_dim: int) -> Iterator[Trial]:
    names = f"store_heads, seal_pages, attend and merge_splits for heads of {head_dim}"
    yield Trial(names, "attention", (head_dim,))
    if isinstance(cache := program.cache, PagedCache):
        yield Trial(
            f"{names} in {cache.keys.codec}/{cache.values.codec}",
            "pages",
            (cache.keys, cache.values, head_dim),
            f"{cache.keys.kernels}{cache.values.kernels}",
        )


@functools.cache
def _checks() -> dict[str, Callable[..., None]]:
    """Late, as they take a while to import and run once on a machine."""
    from bee_core.models.rope import make_rope
    from bee_core.testing.conformance import kernel_checks, op_checks, state_checks
    from bee_core.testing.conformance.graphs import uniform

    def rows(subject: Subject) -> None:
        op_checks.norm(subject, centred=False)
        op_checks.norm(subject, centred=True)
        op_checks.embeddings_and_select(subject)

    def attention(subject: Subject, head_dim: int) -> None:
        gains = uniform(np.random.default_rng(0), 0.5, 1.5, head_dim)
        fields = {"rope": make_rope(head_dim // 2, 1e4), "query_norm": gains, "key_norm": gains}
        state_checks.attention(subject, head_dim=head_dim, gated=True, **fields)

    def pages(subject: Subject, keys: Any, values: Any, head_dim: int) -> None:
        kernel_checks.attention(subject, keys, values, head_dim)
        _rows_agree(subject, keys, values, head_dim)

    return {
        "rows": rows,
        "weights": op_checks.weight_type,
        "mlp": lambda subject, name: op_checks.feed_forward(subject, "F16", name, gated=True),
        "experts": lambda subject: op_checks.experts(subject, "F16", 8, top_k=3, shared=True),
        "attention": attention,
        "pages": pages,
        "delta_rule": state_checks.delta_rule,
    }


def _rows_agree(subject: Subject, keys: Any, values: Any, head_dim: int) -> None:
    """Each size of query tile is a compilation of its own, and all must give the same bits."""
    from bee_core.testing.conformance.graphs import attention_graphs, random_inputs, run_random
    from bee_core.testing.conformance.subject import blank, chain
    from bee_core.testing.conformance.tolerances import expect_identical

    rng = np.random.default_rng(0)
    with subject.drive(attention_graphs(4, 1, head_dim), keys=keys, values=values) as driver:
        run_random(driver, rng, blank(300), graph="store", role="prefill")
        inputs = random_inputs(driver, rng, 16)

        def draft(count: int) -> Any:
            some = {name: rows[:count] for name, rows in inputs.items()}
            return driver.run(blank(count, parents=chain(count)), inputs=some).result

        whole = draft(16)
        for count in (1, 4):
            expect_identical(draft(count), whole[:count], f"{count} rows against 16")


class CheckedDevice:
    """The device that the backend opens. It owns its GPU."""

    def __init__(self, backend: Backend, gpu: Gpu, settings: Settings) -> None:
        self._backend, self._gpu, self._settings = backend, gpu, settings
        self._device = MetalDevice(gpu, settings)

    @property
    def description(self) -> str:
        return self._device.description

    def load(self, program: Program) -> MetalRunner:
        by_subject = {
            f"{self._gpu.identity} {trial.kernels} {_sizes(trial)} {trial.source}": trial
            for trial in trials(program, self._settings)
        }
        new = {key: trial for key, trial in by_subject.items() if not check_cache.has_passed(key)}
        if new:
            log.info("Checking Metal's kernels against their references, once for this machine.")
        for subject, trial in new.items():
            self._try(trial)
            check_cache.note_passed(subject)
        return self._device.load(program)

    def close(self) -> None:
        self._device.close()
        self._gpu.close()

    def _try(self, trial: Trial) -> None:
        from bee_core.testing.conformance.subject import Subject
        from bee_core.testing.driver import installed

        unchecked = attrs.evolve(
            self._backend,
            probe=lambda settings: Probe(self._gpu.name, available=True),
            open=lambda settings: MetalDevice(self._gpu, settings),
        )
        subject = Subject(unchecked, installed(), self._settings.replace(metal_experts="gpu"))
        try:
            _checks()[trial.check](subject, *trial.arguments)
        except Exception as fault:  # A faulty kernel may cause anything, and nothing may pass.
            raise DeviceError(
                f"The Metal kernels {trial.kernels} failed their check on {self._gpu.name}: "
                f"{str(fault).rstrip('.')}. Please report it; --backend cpu does without them."
            ) from fault


def _sizes(trial: Trial) -> list[object]:
    return [argument for argument in trial.arguments if isinstance(argument, tuple)]
