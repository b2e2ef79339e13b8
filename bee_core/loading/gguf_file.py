"""Open a GGUF model, whole or split. Only headers are read."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..contracts.errors import ModelError
from ..contracts.weights import ModelFile, Weight
from ..files import expanded
from .gguf_header import read_header
from .model_files import damaged, open_model_file
from .storage import MappedStorage, MemoryLock, ReadStorage

_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


class _Part(NamedTuple):
    metadata: dict[str, Any]
    weights: list[Weight]


def open_gguf(path: str | os.PathLike[str], *, mmap: bool = True, mlock: bool = False) -> ModelFile:
    """Describe the model in `path`, which may be any part of a split one.

    Without `mmap`, a weight is read when its bytes are first asked for. With `mlock`, it is
    locked in memory from then until it is evicted.
    """
    path = expanded(path)
    if os.path.isdir(path):  # noqa: PTH112 - pathlib's raises for an unreadable parent.
        raise ModelError(f"{path} is a folder. {_advice_for_folder(path)}.")
    lock = MemoryLock() if mlock else None
    parts = {path: _open_part(path, mmap, lock)}
    count = _split_number(path, parts[path], "split.count", 1)
    if count > 1:
        names = _sibling_parts(path, count)
        parts = {name: parts.get(name) or _open_part(name, mmap, lock) for name in names}
        _check_split(parts)

    weights: dict[str, Weight] = {}
    for name, part in parts.items():
        for weight in part.weights:
            if weights.setdefault(weight.name, weight) is not weight:
                raise damaged(name, f"repeats the tensor {weight.name}")
    first = next(iter(parts))
    return ModelFile(first, parts[first].metadata, weights)


def part_names(name: str) -> list[str]:
    """The names of all parts of the split file that `name` belongs to, or `name` alone."""
    match = _PART_NAME.fullmatch(name)
    if match is None or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _advice_for_folder(folder: Path) -> str:
    if model := min(folder.glob("*.gguf"), default=None):
        return f"Pass a file in it, such as {model}"
    if any(folder.glob("*.safetensors")):
        return f"Make a GGUF of it with `bee convert {folder} -o model.gguf`"
    return "Pass the path of a .gguf file"


def _open_part(path: Path, mmap: bool, lock: MemoryLock | None) -> _Part:
    with open_model_file(path) as (file, size):
        header = read_header(path, file, size)
        storage = MappedStorage(file, lock) if mmap else ReadStorage(path, file, lock)
    weights = [
        Weight(name, kind.name, shape, kind.nbytes(shape), storage, offset)
        for name, kind, shape, offset in header.tensors
    ]
    return _Part(header.metadata, weights)


def _split_number(path: Path, part: _Part, key: str, default: int) -> int:
    value = part.metadata.get(key, default)
    if not isinstance(value, int):
        raise damaged(path, f"is corrupt: {key} is not a whole number")
    return value


def _sibling_parts(path: Path, count: int) -> list[Path]:
    siblings = [path.with_name(name) for name in part_names(path.name)]
    if len(siblings) != count or path not in siblings:
        raise ModelError(
            f"{path} is one of {count} parts, which are found by name. "
            f"Name them as in model-00001-of-{count:05}.gguf."
        )
    for sibling in siblings:
        if not sibling.exists():
            raise ModelError(f"{sibling} is missing. Put all {count} parts in the same folder.")
    return siblings


def _check_split(parts: dict[Path, _Part]) -> None:
    for number, (path, part) in enumerate(parts.items()):
        place = _split_number(path, part, "split.no", -1)
        if (place, _split_number(path, part, "split.count", 1)) != (number, len(parts)):
            raise damaged(path, "does not belong with the other parts of its name")
    found = sum(len(part.weights) for part in parts.values())
    for path, part in parts.items():
        if (stated := _split_number(path, part, "split.tensors.count", found)) != found:
            raise damaged(path, f"and its other parts hold {found} tensors, not {stated}")
