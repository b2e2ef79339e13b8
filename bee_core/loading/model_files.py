"""Open any of a model's files, so that whatever is wrong with it becomes one line."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..contracts.errors import ModelError

MAX_HEADER_BYTES = 128 << 20  # Real headers and JSON files stay under 40 MB.


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} {fault}. Download or convert it again.")


@contextlib.contextmanager
def open_model_file(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """An open regular file and its size. A system error in the block becomes a ModelError."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise ModelError(f"{path} is not a regular file. Pass the path of a model file.")
        with path.open("rb") as file:
            yield file, status.st_size
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Check the path, or use -hf REPO.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    if not os.path.exists(path):  # noqa: PTH110 - pathlib's raises for a name that is too long.
        raise ModelError(f"{path} is missing. Download the model's whole folder.")
    with open_model_file(path) as (file, _):
        return parse_object(path, file.read(MAX_HEADER_BYTES))


def parse_object(path: Path, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"holds invalid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, "does not hold a JSON object")
    return value
