"""Open a Hugging Face checkpoint's tensors. Only headers are read.

Layout  A 64-bit length, that many bytes of JSON giving each tensor's type, shape and byte range,
        then the bytes. The `safetensors` package does not give ranges, nor BF16 without PyTorch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..contracts.errors import ModelError
from ..contracts.weights import Storage, Weight
from .model_files import MAX_HEADER_BYTES, damaged, open_model_file, parse_object, read_json
from .storage import MappedStorage
from .weight_types import WEIGHT_TYPES

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")  # Named as ggml names them.


def open_safetensors(folder: str | os.PathLike[str]) -> Mapping[str, Weight]:
    """Every tensor of the checkpoint in `folder`, whole or sharded, or of one file."""
    weights: dict[str, Weight] = {}
    for shard in _shards(Path(folder)):
        for weight in _open_shard(shard):
            if weights.setdefault(weight.name, weight) is not weight:
                raise damaged(shard, f"repeats the tensor {weight.name!r}")
    return weights


def shard_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index refers to."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_plain_name, places.values())):
        raise damaged(index, "does not map tensors to files beside it")
    return sorted(set(places.values()))


def _shards(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib's raises for a name that is too long.
        return [folder]
    if (folder / SINGLE_NAME).exists():
        return [folder / SINGLE_NAME]
    if not (index := folder / INDEX_NAME).exists():
        if shards := sorted(folder.glob("*.safetensors")):
            return shards
        raise ModelError(f"{folder} holds no .safetensors file. Download the model's weights.")
    shards = [folder / name for name in shard_names(index)]
    for shard in shards:
        if not os.path.exists(shard):  # noqa: PTH110
            raise ModelError(f"{shard} is missing. Download all {len(shards)} shards.")
    return shards


def _is_plain_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def _open_shard(path: Path) -> list[Weight]:
    with open_model_file(path) as (file, size):
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise damaged(path, "is truncated, or is not a safetensors file")
        header = parse_object(path, file.read(length))
        storage = MappedStorage(file)
    header.pop("__metadata__", None)
    weights = [_weight(path, name, entry, storage, 8 + length) for name, entry in header.items()]
    end = max((weight.offset + weight.nbytes for weight in weights), default=0)
    if end > size:
        raise damaged(path, f"is truncated: it has {size:,} of its {end:,} bytes")
    return [weight for weight in weights if weight.nbytes]  # No model uses an empty tensor.


def _weight(path: Path, name: str, entry: Any, storage: Storage, data_start: int) -> Weight:
    match entry:
        case {"dtype": str(kind), "shape": list(axes), "data_offsets": [int(start), int(stop)]} if (
            start >= 0 and all(type(axis) is int and axis >= 0 for axis in axes)
        ):
            if kind not in _TYPES:
                raise ModelError(
                    f"{path} stores {name!r} as {kind!r:.20}, which Bee does not read. "
                    "Use the model's unquantised checkpoint, or a GGUF of it."
                )
            shape = tuple(axes) or (1,)
            if WEIGHT_TYPES[kind].nbytes(shape) == stop - start:
                return Weight(name, kind, shape, stop - start, storage, data_start + start)
    raise damaged(path, f"is corrupt: it describes the tensor {name!r} wrongly")
