"""What every reader of a file owes its user: a result, or a refusal in one line."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from bee_core import BeeError, Engine
from bee_core.plugins.registry import Registry
from bee_core.text import chat_template  # noqa: F401 - Loaded late, and so not instrumented.

from .files import UnwritableError

LONGEST_REFUSAL = 1000
REGISTRY = Registry.discover()


def may_refuse(read: Callable[[bytes], object]) -> Callable[[bytes], bool]:
    """Make a harness's `check`, which says whether the input was accepted."""

    @functools.wraps(read)
    def check(data: bytes) -> bool:
        try:
            read(data)
        except UnwritableError:
            return False
        except BeeError as refusal:
            assert str(refusal).isprintable(), f"not one clean line: {refusal}"
            assert len(str(refusal)) < LONGEST_REFUSAL, f"too long to read: {refusal}"
            return False
        return True

    return check


def chat(**options: Any) -> None:
    """Load and run, since the kernels trust whatever the header's checks let through."""
    settings = REGISTRY.settings(backend="cpu", threads=1, ctx_size=64, **options)
    with Engine(settings, REGISTRY) as engine:
        engine.generate([{"role": "user", "content": "the é"}], max_tokens=4, seed=1)
