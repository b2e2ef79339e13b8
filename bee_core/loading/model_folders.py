"""The models in a folder, told from their projectors and drafters by the files' names."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ..contracts.stores import StoredModel
from .gguf_file import part_names
from .hub_choice import is_gguf_model

_DRAFTERS = ("mtp-", "dflash-", "dspark-", "eagle3-")


def models_in(folder: Path, source: str) -> list[StoredModel]:
    """Each whole model, named by its file's stem, with the folder's projector and drafter."""
    files = sorted(folder.glob("*.[gG][gG][uU][fF]"))
    projector = next((file for file in files if "mmproj" in file.name.lower()), None)
    firsts = [file for file in files if is_gguf_model(file.name)]
    drafters = [file for file in firsts if file.name.lower().startswith(_DRAFTERS)]
    drafter = next(iter(drafters), None)
    models = []
    for first in (file for file in firsts if file not in drafters):
        parts = tuple(folder / name for name in part_names(first.name))
        name = first.stem.removesuffix(f"-00001-of-{len(parts):05}")
        with contextlib.suppress(OSError):  # A part is missing, or a link leads nowhere.
            nbytes = sum(part.stat().st_size for part in parts)
            models.append(
                StoredModel(
                    name, first, nbytes, source, parts=parts, projector=projector, drafter=drafter
                )
            )
    return models
