"""Which of a repository's files to take, judged by their names."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from ..contracts.errors import ModelError
from .gguf_file import part_names
from .safetensors_file import INDEX_NAME, SINGLE_NAME
from .weight_types import CONVERSION_TYPES

if TYPE_CHECKING:
    from .hub_client import Repository

_QUANT_IN_NAME = re.compile(
    r"(?<![a-z0-9])((?:[it]?q\d|b?f16|f32|..fp4)\w*)(?:-\d+-of-\d+)?\.gguf", re.IGNORECASE
)
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")


def choose_gguf(repository: Repository, quant: str, *, drafter: bool) -> str | None:
    """llama.cpp's choice. None means that the safetensors will have to serve."""
    models = [name for name in repository.files if _is_gguf_model(name)]
    # A repository may hold a model and its drafter side by side.
    models = [name for name in models if _is_drafter(name, models) == drafter] or models
    for wanted in [quant] if quant else _PREFERRED_QUANTS:
        tag = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if chosen := next(filter(tag.search, models), None):
            return chosen
    if models and not quant:
        return models[0]

    convertible = CONVERSION_TYPES if weight_files(repository) else ()
    if convertible and quant in ("", *convertible):
        return None
    quants = [match[1].upper() if (match := _QUANT_IN_NAME.search(n)) else n for n in models]
    if choices := ", ".join(dict.fromkeys([*quants, *convertible])):
        raise ModelError(f"{repository.name} has no {quant}. Choose from {choices}.")
    raise ModelError(
        f"{repository.name} holds neither a GGUF nor safetensors. Use a repository that does."
    )


def _is_gguf_model(name: str) -> bool:
    file = PurePosixPath(name).name.lower()
    companion = "mmproj" in file or file.startswith("imatrix") or file.endswith("imatrix.gguf")
    return file.endswith(".gguf") and not companion and part_names(name)[0] == name


def _is_drafter(name: str, models: list[str]) -> bool:
    """A drafter is named for the model beside it, with its own kind in front: mtp-NAME.gguf."""
    kind, *rest = _words(name)
    return any(rest[:1] == [first] != [kind] for first, *_ in map(_words, models))


def _words(name: str) -> list[str]:
    return PurePosixPath(name).name.lower().split("-")


def weight_files(repository: Repository) -> list[str]:
    return [name for name in (SINGLE_NAME, INDEX_NAME) if name in repository.files][:1]
