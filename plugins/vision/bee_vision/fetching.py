"""The projector that goes with `-hf`: the repository's own GGUF, or its checkpoint converted."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from bee_core.loading.companions import fetch_companion

from .convert import CONVERTERS, PREPROCESSOR

# Towers suffer more from quantisation than language models do, and are small beside them.
_PREFERRED_TYPES = ("f16", "bf16", "q8_0", "f32")


def fetch_projector(spec: str) -> Path | None:
    return fetch_companion(spec, "mmproj", _choose, CONVERTERS, [PREPROCESSOR])


def _choose(files: Sequence[str]) -> str | None:
    return min(filter(_is_projector, files), key=_preference, default=None)


def _is_projector(name: str) -> bool:
    file = PurePosixPath(name).name.lower()
    return "mmproj" in file and file.endswith(".gguf")


def _preference(name: str) -> int:
    words = re.split(r"[-./]", name.lower())
    ranks = (rank for rank, kind in enumerate(_PREFERRED_TYPES) if kind in words)
    return next(ranks, len(_PREFERRED_TYPES))
