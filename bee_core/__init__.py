"""Bee: a local LLM engine for GGUF models.

Programs start from `Engine`; plugins from `hookimpl` and `bee_core.contracts`.
"""

from . import _check_built  # noqa: F401
from .contracts.errors import (
    BeeError,
    ConfigError,
    ContextOverflowError,
    DeviceError,
    ModelError,
    RequestError,
)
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
