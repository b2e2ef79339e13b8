"""Bee: a local LLM engine for GGUF models.

Programs start from `Engine`; plugins from `hookimpl` and `bee_core.contracts`.
"""

import importlib
from typing import TYPE_CHECKING

from . import _check_built  # noqa: F401
from .contracts.errors import (
    BeeError,
    ConfigError,
    ContextOverflowError,
    DeviceError,
    ModelError,
    RequestError,
)

if TYPE_CHECKING:
    from .contracts.replies import Delta, ToolCall
    from .engine.engine import Engine
    from .engine.generation import Generation
    from .engine.keywords import GenerateOptions, LoadOptions
    from .engine.prompt import Prompt
    from .engine.results import Piece, Result, Usage
    from .engine.stream import AsyncStream, Stream
    from .hookspecs import hookimpl

__all__ = [
    "AsyncStream",
    "BeeError",
    "ConfigError",
    "ContextOverflowError",
    "Delta",
    "DeviceError",
    "Engine",
    "GenerateOptions",
    "Generation",
    "LoadOptions",
    "ModelError",
    "Piece",
    "Prompt",
    "RequestError",
    "Result",
    "Stream",
    "ToolCall",
    "Usage",
    "hookimpl",
]

# These wait for their first use, so that `bee` starts running before NumPy and the engine load.
_LATE = {
    "contracts.replies": ("Delta", "ToolCall"),
    "engine.engine": ("Engine",),
    "engine.generation": ("Generation",),
    "engine.keywords": ("GenerateOptions", "LoadOptions"),
    "engine.prompt": ("Prompt",),
    "engine.results": ("Piece", "Result", "Usage"),
    "engine.stream": ("AsyncStream", "Stream"),
    "hookspecs": ("hookimpl",),
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _LATE.items():
            if name in names:
                return getattr(importlib.import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
