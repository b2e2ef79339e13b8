"""Bee: a local LLM engine for GGUF models."""

from .contracts.errors import BeeError, ConfigError, ContextOverflowError, ModelError, RequestError
from .hookspecs import hookimpl

__all__ = [
    "BeeError",
    "ConfigError",
    "ContextOverflowError",
    "ModelError",
    "RequestError",
    "hookimpl",
]
