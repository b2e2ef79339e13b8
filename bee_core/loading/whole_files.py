"""Write a file so that it is either whole or absent, whatever interrupts the writer."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ..contracts.errors import BeeError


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
