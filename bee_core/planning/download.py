"""Fetch all that a run would, without running it."""

from pathlib import Path

from ..plugins.registry import Registry
from .sources import Sources


def download(registry: Registry, repository: str) -> Path:
    """The model that `-hf` would load. Its projector comes too, and both are checked."""
    return Sources.open(registry, registry.settings(hf_repo=repository)).model.file.path
