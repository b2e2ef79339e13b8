"""Paths that a user typed. pathlib raises on some, before anything could say what is wrong."""

import os
from pathlib import Path

import platformdirs


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. An unknown user's `~name` stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolved(path: str | os.PathLike[str]) -> Path:
    """Also absolute, with links followed as far as they lead."""
    return Path(os.path.realpath(expanded(path)))


def cache_folder() -> Path:
    """Where Bee keeps what it can make again: `BEE_CACHE`, or the platform's cache folder.

    It may not exist yet.
    """
    chosen = os.environ.get("BEE_CACHE")
    return expanded(chosen) if chosen else platformdirs.user_cache_path("bee")
