"""The one format of every file here.

    "BEEPROMPT", then the format's version as a uint32
    records, each a uint64 length, a uint32 CRC-32 and so many bytes; all little-endian

The first record is JSON: a `label` that says what the file must be, and a `tree` of its contents.
One record follows for each array of the tree, and in a slot's file one for each page.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from bee_core import BeeError, RequestError
from bee_core.contracts.arrays import Bytes
from bee_core.files import replacing
from bee_core.planning import SlotSnapshot

VERSION = 1
_START = b"BEEPROMPT" + struct.pack("<I", VERSION)
_RECORD = struct.Struct("<QI")


def write(path: Path, label: str, contents: object, pages: Iterable[Bytes] = ()) -> None:
    """Whole or not at all, and for this user's eyes alone."""
    arrays: list[Bytes] = []
    header = json.dumps({"label": label, "tree": _encode(contents, arrays)}).encode()
    with replacing(path) as partial:
        partial.chmod(0o600)
        with partial.open("wb") as file:
            file.write(_START)
            for array in itertools.chain([np.frombuffer(header, np.uint8)], arrays, pages):
                file.write(_RECORD.pack(array.nbytes, zlib.crc32(array.data)))
                file.write(array.data)


def read(path: Path, label: str) -> tuple[Any, Iterator[Bytes]]:
    """The contents, and the pages that follow them."""
    records = _records(path)
    with _reading(path):
        header = json.loads(next(records).tobytes())
        if header["label"] != label:
            raise RequestError(
                f"{path.name} was saved with another model, cache type, drafter or backend."
            )
        return _decode(header["tree"], records), records


def _records(path: Path) -> Iterator[Bytes]:
    with _reading(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if file.read(len(_START)) != _START:
            raise RequestError(f"{path.name} is not a prompt that this version of Bee saved.")
        while file.tell() < size:
            nbytes, checksum = _RECORD.unpack(file.read(_RECORD.size))
            data = np.empty(min(nbytes, size - file.tell()), np.uint8)
            if file.readinto(data.data) != nbytes or zlib.crc32(data.data) != checksum:
                raise ValueError
            yield data


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BeeError:
        raise
    except OSError as error:
        raise RequestError(f"Cannot read {path.name}: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, struct.error):
        raise RequestError(f"{path.name} is damaged.") from None


def _encode(value: object, arrays: list[Bytes]) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return {"dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, Sequence):
        items = [_encode(item, arrays) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    kind = SlotSnapshot if isinstance(value, SlotSnapshot) else type(value)
    if not attrs.has(kind) or "<locals>" in kind.__qualname__:
        raise BeeError(
            f"Prompts cannot be saved, for a plugin's snapshot holds a {kind.__name__}. Only "
            "numbers, arrays, sequences and attrs classes of those can be written."
        )
    fields = {f.alias: _encode(getattr(value, f.name), arrays) for f in attrs.fields(kind)}
    return {"module": kind.__module__, "class": kind.__qualname__, "fields": fields}


def _decode(tree: Any, records: Iterator[Bytes]) -> Any:
    if isinstance(tree, list):
        return [_decode(item, records) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "tuple" in tree:
        return tuple(_decode(tree["tuple"], records))
    if "dtype" in tree:
        return next(records).view(tree["dtype"]).reshape(tree["shape"])
    # A file imports nothing, and can make nothing but a snapshot.
    kind = getattr(sys.modules[tree["module"]], tree["class"])
    if not (attrs.has(kind) and hasattr(kind, "nbytes")):
        raise ValueError
    return kind(**{name: _decode(field, records) for name, field in tree["fields"].items()})
