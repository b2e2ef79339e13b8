"""The projector that goes with `-hf`: the repository's own GGUF, or its checkpoint converted."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from bee_core.loading import hub
from bee_core.loading.gguf_file import part_names
from bee_core.loading.model_files import read_json

if TYPE_CHECKING:
    from bee_core.loading.hub_client import Repository

# Towers suffer more from quantisation than language models do, and are small beside them.
_PREFERRED_TYPES = ("f16", "bf16", "q8_0", "f32")


def fetch_projector(spec: str) -> Path | None:
    return hub.fetch_companion(spec, "mmproj", _fetch)


def _fetch(repository: Repository, folder: Path) -> Path | None:
    if ready := [name for name in repository.files if _is_projector(name)]:
        return repository.download(part_names(min(ready, key=_preference)))[0]
    from .convert import CONVERTIBLE, PREPROCESSOR, convert, output_name  # Late: `gguf` is slow.

    needed = ["config.json", PREPROCESSOR]
    if not set(needed) <= set(repository.files):
        return None
    if read_json(repository.download(needed)[0]).get("model_type") not in CONVERTIBLE:
        return None
    name = repository.name.partition("/")[2]
    output = folder / output_name(name)
    convert(hub.download_checkpoint(repository), output, name)
    return output


def _is_projector(name: str) -> bool:
    file = PurePosixPath(name).name.lower()
    return "mmproj" in file and file.endswith(".gguf")


def _preference(name: str) -> int:
    words = re.split(r"[-./]", name.lower())
    ranks = (rank for rank, kind in enumerate(_PREFERRED_TYPES) if kind in words)
    return next(ranks, len(_PREFERRED_TYPES))
