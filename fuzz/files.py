"""Model files written from plain descriptions, with none of a proper writer's checks."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bee_core.contracts.weights import ModelFile
from bee_core.loading.weight_types import WEIGHT_TYPES

from .documents import encode

LARGEST_FILE = 4 << 20
TINY: dict[str, Any] = {
    "width": 32, "hidden": 96, "heads": 2, "kv_heads": 1, "head_dim": 32, "delta_dim": 32,
    "experts": 3, "context": 256,
}  # fmt: skip

_FORMATS = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}
_STRING, _ARRAY = 8, 9


class UnwritableError(Exception):
    """The format cannot hold what a mutation made of the description."""


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error):
        raise UnwritableError from None


def description(file: ModelFile) -> dict[str, Any]:
    keys = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in file.metadata.items()}
    tensors = {name: [weight.type, *weight.shape] for name, weight in file.weights.items()}
    return keys | {"tensors": tensors}


def gguf_parts(described: Any) -> tuple[bytes, bytes]:
    """The header and the tensors' bytes."""
    with writing():
        keys = {key: value for key, value in described.items() if key != "tensors"}
        header = b"GGUF" + struct.pack("<IQQ", 3, len(described["tensors"]), len(keys))
        header += b"".join(_string(key) + _typed(value) for key, value in keys.items())
        data = b""
        for name, (kind, *shape) in described["tensors"].items():
            numbers = len(shape), *shape[::-1], WEIGHT_TYPES[kind].code, len(data)
            header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", *numbers)
            data += _padded(_values(kind, shape))
    return _padded(header), data


def write_gguf(path: Path, described: Any) -> Path:
    return write(path, b"".join(gguf_parts(described)))


def safetensors_parts(tensors: Any) -> tuple[bytes, bytes]:
    header, data = {}, b""
    with writing():
        for name, (kind, *shape) in tensors.items():
            start, data = len(data), data + _values(kind, shape)
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, len(data)]}
    return encode(header), data


def write_safetensors(path: Path, header: bytes, data: bytes) -> Path:
    return write(path, struct.pack("<Q", len(header)) + header + data)


def write(path: Path, data: bytes) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # The last input's file may still be mapped.
    path.write_bytes(data)
    return path


def _values(kind: str, shape: list[int]) -> bytes:
    """Zeros, but for a list of token ids, which must differ."""
    if not all(type(axis) is int for axis in shape) or math.prod(shape) > LARGEST_FILE:
        raise UnwritableError
    if kind in ("I32", "I64"):
        return np.arange(math.prod(shape), dtype=f"int{kind[1:]}").tobytes()
    return bytes(WEIGHT_TYPES[kind].nbytes(tuple(shape)))


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 32)


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _typed(value: Any) -> bytes:
    items = value if isinstance(value, list) else [value]
    kind = type(items[0]) if items else int
    if kind is str:
        code, data = _STRING, b"".join(map(_string, items))
    else:
        code, letter = _FORMATS[kind]
        data = struct.pack(f"<{len(items)}{letter}", *items)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, code, len(items)) + data
    return struct.pack("<I", code) + data
