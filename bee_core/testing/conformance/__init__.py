"""Conformance suites for backends, codecs, architectures and strategies.

`bee doctor` runs the first two, and pytest can run any:

    from bee_core.testing.conformance import as_test, codec_checks

    test_conformance = as_test(codec_checks("mine"))

Each function takes an installed name, or the thing itself. `plugins` adds modules that are not
installed, and other keywords are settings for the backend, such as `threads=2`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from ...contracts.backend import Backend
from ...contracts.codec import Codec
from ...contracts.program import Program
from ...loading.gguf_file import open_gguf
from ...plugins.negotiation import describe
from ...plugins.registry import Registry
from ..driver import installed
from . import (
    chosen_checks,
    format_checks,
    golden,
    kernel_checks,
    model_checks,
    needs_checks,
    op_checks,
    plugin_checks,
    state_checks,
)
from .check import Check, Outcome, as_test, select
from .subject import Subject

__all__ = [
    "Check",
    "Outcome",
    "architecture_checks",
    "as_test",
    "backend_checks",
    "codec_checks",
    "golden_checks",
    "program_checks",
    "select",
    "strategy_checks",
]


def backend_checks(
    backend: str | Backend, /, *, plugins: Sequence[object] = (), **settings: Any
) -> list[Check]:
    """Every op, weight type and cache rule, and the kernels of each codec that it has any for."""
    subject = _subject(backend, _registry(plugins), settings)
    groups = (op_checks, state_checks, needs_checks, model_checks)
    checks = _bind(subject, (check for group in groups for check in group.checks(subject)))
    for codec, name in subject.registry.kernels:
        if name == subject.backend.name:
            checks += _kernel_checks(subject, codec)
    return checks


def codec_checks(
    codec: str | Codec,
    /,
    *,
    backends: Sequence[str | Backend] | None = None,
    plugins: Sequence[object] = (),
    **settings: Any,
) -> list[Check]:
    """Its reference, then its kernels: by default on every backend that it has any for."""
    registry = _registry(plugins)
    found = registry.find(registry.codecs, codec, "cache type") if isinstance(codec, str) else codec
    checks = [
        Check(f"reference/{found.name}/{name}", partial(check, found))
        for name, check in format_checks.checks()
    ]
    if found.value_format:
        for_values = attrs.evolve(found, format=found.value_format)
        checks += [
            Check(f"reference/{found.name}/values-{name}", partial(check, for_values))
            for name, check in format_checks.checks()
        ]
    if backends is None:
        with_kernels = [backend for name, backend in registry.kernels if name == found.name]
        backends = [name for name in with_kernels if name in registry.backends]
    for backend in backends:
        checks += _kernel_checks(_subject(backend, registry, settings), found.name)
    return checks


def architecture_checks(
    file: Path | str,
    /,
    *,
    recording: plugin_checks.Recording | None = None,
    backends: Sequence[str | Backend] = ("cpu",),
    plugins: Sequence[object] = (),
    **settings: Any,
) -> list[Check]:
    """A small model of the family, with 256 tokens or more: its graph, and then each backend.

    Only `recording`, tokens and their logits from elsewhere, shows that the graph is the right one.
    """
    registry = _registry(plugins)
    model = describe(registry, open_gguf(file), registry.settings(**settings))
    name = model.file.architecture
    checks = [Check(f"reference/{name}/described", partial(plugin_checks.described, model))]
    if recording:
        compare = partial(plugin_checks.recorded, model, recording)
        checks.append(Check(f"reference/{name}/recorded", compare))
    named = [(f"{name}/{each}", check) for each, check in plugin_checks.on_a_backend(model)]
    for backend in backends:
        checks += _bind(_subject(backend, registry, settings), named)
    return checks


def strategy_checks(strategy: str, /, *, model: Path | None = None, **options: Any) -> list[Check]:
    """Through the engine, on a tiny Llama or on `model`. The options are those of `Engine.load`."""
    named = plugin_checks.strategy(strategy, model, options)
    return [Check(f"strategy/{strategy}/{name}", check) for name, check in named]


def golden_checks(
    backend: str | Backend, folder: Path, /, *, plugins: Sequence[object] = (), **settings: Any
) -> list[Check]:
    """The folder's recorded logits and quantised blocks."""
    subject = _subject(backend, _registry(plugins), settings)
    return _bind(subject, golden.checks(subject, folder))


def program_checks(
    backend: str | Backend, program: Program, /, *, plugins: Sequence[object] = (), **settings: Any
) -> list[Check]:
    """A few quick checks that cover the kernels which this program uses."""
    subject = _subject(backend, _registry(plugins), settings)
    return _bind(subject, dict(chosen_checks.checks(subject, program)).items())


def _registry(plugins: Sequence[object]) -> Registry:
    return Registry.discover(plugins) if plugins else installed()


def _subject(backend: str | Backend, registry: Registry, settings: dict[str, Any]) -> Subject:
    if isinstance(backend, str):
        backend = registry.find(registry.backends, backend, "backend")
    return Subject(backend, registry, registry.settings(**settings))


def _kernel_checks(subject: Subject, codec: str) -> list[Check]:
    named = ((f"{codec}/{name}", check) for name, check in kernel_checks.checks(codec))
    return _bind(subject, named)


def _bind(subject: Subject, named: Iterable[tuple[str, Callable[[Subject], None]]]) -> list[Check]:
    prefix = subject.backend.name
    return [Check(f"{prefix}/{name}", partial(check, subject)) for name, check in named]
