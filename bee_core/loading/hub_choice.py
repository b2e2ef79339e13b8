"""Which of a repository's files to take, judged by their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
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
DRAFTER_KINDS = ("dflash", "mtp")  # How their names begin, with the best first.


def choose_model(repository: Repository, quant: str) -> str | None:
    """llama.cpp's choice. None means that the safetensors will have to serve."""
    files = _gguf_models(repository)
    models = [name for name in files if not _is_drafter(name, files)]
    if files and not models and repository.offline:
        raise ModelError(
            f"Only a drafter of {repository.name} is on disk, and Hugging Face cannot be reached. "
            "Check the connection and try again."
        )
    return _choose(repository, models or files, quant)


def choose_drafter(repository: Repository, quant: str, preferred: str) -> str | None:
    """The same among its drafters, of which those of the `preferred` kind go first."""
    files = _gguf_models(repository)
    by_kind = (_of_kind(files, kind) for kind in (preferred, *DRAFTER_KINDS))
    drafters = [name for name in files if _is_drafter(name, files)]
    suitable = (names for names in by_kind if names and (not quant or _tagged(names, [quant])))
    return _choose(repository, next(suitable, drafters or files), quant)


def choose_companion(repository: Repository, kind: str) -> str | None:
    """The drafter of this kind that stands beside the repository's model."""
    names = _of_kind(_gguf_models(repository), kind)
    return _tagged(names, _PREFERRED_QUANTS) or next(iter(names), None)


def _choose(repository: Repository, models: list[str], quant: str) -> str | None:
    if chosen := _tagged(models, [quant] if quant else _PREFERRED_QUANTS):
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


def _tagged(names: list[str], quants: Sequence[str]) -> str | None:
    tags = (re.compile(rf"(^|[-./]){re.escape(quant)}[-.]", re.IGNORECASE) for quant in quants)
    return next((name for tag in tags for name in names if tag.search(name)), None)


def _of_kind(names: list[str], kind: str) -> list[str]:
    return [name for name in names if _words(name)[0] == kind]


def _gguf_models(repository: Repository) -> list[str]:
    return list(filter(is_gguf_model, repository.files))


def is_gguf_model(name: str) -> bool:
    file = PurePosixPath(name).name.lower()
    companion = "mmproj" in file or file.startswith("imatrix") or file.endswith("imatrix.gguf")
    return file.endswith(".gguf") and not companion and part_names(name)[0] == name


def _is_drafter(name: str, models: list[str]) -> bool:
    """A drafter is named for the model beside it, with its own kind in front: mtp-NAME.gguf."""
    kind, *rest = _words(name)
    beside = any(rest[:1] == [first] != [kind] for first, *_ in map(_words, models))
    return beside or kind in DRAFTER_KINDS


def _words(name: str) -> list[str]:
    return PurePosixPath(name).name.lower().split("-")


def weight_files(repository: Repository) -> list[str]:
    return [name for name in (SINGLE_NAME, INDEX_NAME) if name in repository.files][:1]
