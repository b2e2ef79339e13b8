"""Write a file so that it is either whole or absent, whatever interrupts the writer."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..contracts.errors import BeeError

_DIGEST_BYTES = 32


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield `<path>.partial` to write, and rename it to `path` if the block succeeds.

    Writers of one path take turns. What a killed writer leaves is reused by the next.
    """
    target = Path(os.path.realpath(path))  # Write through a link, as opening it would.
    partial = target.with_name(f"{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _exclusive(partial) as descriptor:
            try:
                yield partial
                os.fsync(descriptor)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
            partial.replace(target)
    except OSError as error:
        raise BeeError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the folder's permissions and free space."
        ) from None


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[int]:
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The writer that we waited for has renamed or removed the file that we opened.
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file.fileno()
                return


def write_checked(path: Path, data: bytes) -> None:
    """Store a cached result behind a checksum, since its reader would trust whatever it holds."""
    with replacing(path) as partial:
        partial.write_bytes(hashlib.sha256(data).digest() + data)


def read_checked(path: Path) -> bytes:
    """What `write_checked` stored, or nothing if the file is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == digest else b""
