"""Where Bee keeps what it can make again: converted models and compiled kernels."""

import os
from pathlib import Path

import platformdirs

from .paths import expanded


def cache_folder() -> Path:
    """`BEE_CACHE`, or the platform's cache folder for Bee. It may not exist yet."""
    chosen = os.environ.get("BEE_CACHE")
    return expanded(chosen) if chosen else platformdirs.user_cache_path("bee")
