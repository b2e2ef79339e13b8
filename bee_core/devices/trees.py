"""Moved to `bee_core.planning`."""

from ..planning import Kept, Tree, kept_paths

__all__ = ["Kept", "Tree", "kept_paths"]
