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
from .engine.engine import Engine
from .engine.generation import Generation
from .engine.prompt import Prompt
from .engine.results import Piece, Result, Usage
from .engine.stream import Stream
from .hookspecs import hookimpl

__all__ = [
    "BeeError",
    "ConfigError",
    "ContextOverflowError",
    "DeviceError",
    "Engine",
    "Generation",
    "ModelError",
    "Piece",
    "Prompt",
    "RequestError",
    "Result",
    "Stream",
    "Usage",
    "hookimpl",
]
