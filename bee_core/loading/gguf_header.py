"""Parse the header of one GGUF file, trusting none of it.

Layout  "GGUF", version, tensor count, key count; the keys with their typed values; each tensor's
        name, shape (innermost first), type and offset; padding; the tensors' bytes.
"""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..contracts.errors import ModelError
from . import _strings
from .model_files import MAX_HEADER_BYTES, damaged
from .weight_types import WEIGHT_TYPES, WeightType

# The limits make a wrong count in a large file fail quickly.
MAX_ENTRIES = 1 << 16
MAX_AXES = 4

_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?",
    10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
_TYPES_BY_CODE = {kind.code: kind for kind in WEIGHT_TYPES.values()}


class TensorEntry(NamedTuple):
    name: str
    type: WeightType
    shape: tuple[int, ...]  # In NumPy's order.
    offset: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorEntry]  # With offsets from the start of the file.


class StringArray(Sequence[str]):
    """Strings that stay packed until they are read. Iterating keeps no copy of them."""

    def __init__(self, packed: bytes, length: int) -> None:
        self.packed = packed
        self._length = length

    @classmethod
    def of(cls, strings: Sequence[str]) -> StringArray:
        encoded = [string.encode() for string in strings]
        return cls(b"".join(struct.pack("<Q", len(text)) + text for text in encoded), len(encoded))

    @functools.cached_property
    def _unpacked(self) -> list[str]:
        return list(self)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return iter(_strings.decode(self.packed))

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked[index]

    def __repr__(self) -> str:
        return f"<{self._length} strings>"


def read_header(path: Path, file: BinaryIO, size: int) -> Header:
    """The keys and tensors of an open file. Every tensor lies within its `size` bytes."""
    _check_signature(path, file.read(64))
    length = min(size, MAX_HEADER_BYTES)
    with (
        mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as mapping,
        memoryview(mapping) as data,
    ):
        return _Parser(path, data, size).header()


def _check_signature(path: Path, start: bytes) -> None:
    if not start:
        raise damaged(path, "is empty")
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{path} is not a GGUF file{_guess_format(start)}.")
    if len(start) < 8:
        raise damaged(path, "is truncated inside its header")
    version = int.from_bytes(start[4:8], "little")
    if int.from_bytes(start[4:8], "big") in (2, 3):
        raise ModelError(f"{path} is a big-endian GGUF. Use the model's little-endian file.")
    if version not in (2, 3):
        raise damaged(path, f"has GGUF version {version}, and Bee reads 2 and 3")


def _guess_format(start: bytes) -> str:
    if start[7:9] == b"\0{":
        return " but safetensors. Run `bee convert` on its folder"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return " but a web page. Download the file itself, or use -hf REPO"
    if start.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer. Run `git lfs pull`, or use -hf REPO"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return " but the older GGML format. Download the model's GGUF"
    return ". Pass a .gguf model, or use -hf REPO"


class _Parser:
    def __init__(self, path: Path, data: memoryview, file_size: int) -> None:
        self._path = path
        self._data = data
        self._file_size = file_size
        self._position = 8  # Past the signature and the version.

    def header(self) -> Header:
        tensor_count, key_count = self._numbers("<QQ")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise damaged(self._path, f"claims {tensor_count} tensors and {key_count} keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name()
            if key in metadata:
                raise damaged(self._path, f"has the key {key!r} twice")
            metadata[key] = self._value(key)
        tensors = [self._tensor() for _ in range(tensor_count)]
        return Header(metadata, self._placed(tensors, metadata.get("general.alignment", 32)))

    def _overrun(self) -> ModelError:
        return damaged(self._path, "is truncated or corrupt: its header runs past its end")

    def _take(self, nbytes: int) -> bytes:
        start = self._position
        if not 0 <= nbytes <= len(self._data) - start:
            raise self._overrun()
        self._position += nbytes
        return self._data[start : self._position].tobytes()

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _string(self) -> str:
        return self._take(*self._numbers("<Q")).decode(errors="replace")

    def _name(self) -> str:
        """A key or a tensor's name. Messages quote these, so they must be short and printable."""
        (length,) = self._numbers("<Q")
        name = self._take(length).decode(errors="replace") if length <= 512 else ""
        if not name or not name.isprintable():
            raise damaged(self._path, f"is corrupt near byte {self._position} of its header")
        return name

    def _value(self, key: str) -> Any:
        (code,) = self._numbers("<I")
        if code == _STRING:
            return self._string()
        if code != _ARRAY:
            return self._numbers(self._number_format(key, code))[0]
        code, count = self._numbers("<IQ")
        if count > len(self._data):
            raise self._overrun()
        if code == _STRING:
            end = _strings.find_end(self._data, self._position, count)
            return StringArray(self._take(end - self._position), count)
        dtype = np.dtype(self._number_format(key, code))
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _number_format(self, key: str, code: int) -> str:
        if code not in _NUMBER_FORMATS:
            raise damaged(self._path, f"is corrupt: the key {key} has unknown value type {code}")
        return _NUMBER_FORMATS[code]

    def _tensor(self) -> TensorEntry:
        name = self._name()
        (axes,) = self._numbers("<I")
        if axes > MAX_AXES:
            raise damaged(self._path, f"is corrupt: the tensor {name} has {axes} axes")
        shape = self._numbers(f"<{axes}Q")[::-1] or (1,)
        code, offset = self._numbers("<IQ")
        kind = _TYPES_BY_CODE.get(code)
        if kind is None:
            raise ModelError(
                f"{self._path} stores {name} in weight type {code}, which Bee does not know. "
                "Use a standard quantisation of the model, such as Q4_K_M or Q8_0."
            )
        if 0 in shape or shape[-1] % kind.block_values:
            raise damaged(self._path, f"is corrupt: {name} cannot be {kind.name} of shape {shape}")
        return TensorEntry(name, kind, shape, offset)

    def _placed(self, tensors: list[TensorEntry], alignment: Any) -> list[TensorEntry]:
        if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
            raise damaged(self._path, "is corrupt: its alignment is not a usable power of two")
        start = end = -(-self._position // alignment) * alignment
        placed = [tensor._replace(offset=start + tensor.offset) for tensor in tensors]
        for tensor in sorted(placed, key=lambda tensor: tensor.offset):
            if tensor.offset < end or tensor.offset % alignment:
                raise damaged(self._path, f"is corrupt: the tensor {tensor.name} is misplaced")
            end = tensor.offset + tensor.type.nbytes(tensor.shape)
        if placed and end > self._file_size:
            raise damaged(
                self._path, f"is truncated: it has {self._file_size:,} of its {end:,} bytes"
            )
        return placed
