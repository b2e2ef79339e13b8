"""A plugin's own file for a model from `-hf`, such as its projector. Public."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..contracts.conversion import Converter
from . import hub
from .gguf_file import part_names
from .model_files import read_json

if TYPE_CHECKING:
    from .hub_client import Repository

__all__ = ["fetch_companion"]


def fetch_companion(
    spec: str,
    role: str,
    choose: Callable[[Sequence[str]], str | None],
    converters: Sequence[Converter] = (),
    needed: Sequence[str] = (),
) -> Path | None:
    """The GGUF that `choose` picks among the repository's files. The answer is remembered.

    Failing that, its checkpoint is converted to ROLE-NAME-F16.gguf, if it has the `needed` files
    and one of the `converters` is named for its own model_type.
    """

    def fetch(repository: Repository, folder: Path) -> Path | None:
        if chosen := choose(repository.files):
            return repository.download(part_names(chosen))[0]
        files = ["config.json", *needed]
        if not converters or not set(files) <= set(repository.files):
            return None
        kind = read_json(repository.download(files)[0]).get("model_type")
        converter = next((each for each in converters if each.name == kind), None)
        if converter is None:
            return None
        from .convert import convert  # Late: `gguf` is slow to import.

        name = repository.name.partition("/")[2]
        output = folder / f"{role}-{name}-F16.gguf"
        convert(hub.download_checkpoint(repository), output, "F16", name=name, converter=converter)
        return output

    return hub.fetch_companion(spec, role, fetch)
