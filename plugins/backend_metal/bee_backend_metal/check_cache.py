"""Checks that have passed on this machine. A failure is never kept, so it is always said aloud."""

import contextlib
import functools
import hashlib
from pathlib import Path

from bee_core.files import cache_folder


def has_passed(subject: str) -> bool:
    with contextlib.suppress(OSError):
        return _mark(subject).exists()
    return False


def note_passed(subject: str) -> None:
    with contextlib.suppress(OSError):  # Without a cache folder, the check runs at every load.
        _mark(subject).parent.mkdir(parents=True, exist_ok=True)
        _mark(subject).touch()


def _mark(subject: str) -> Path:
    return cache_folder() / "metal" / hashlib.sha256(_own_digest() + subject.encode()).hexdigest()


@functools.cache
def _own_digest() -> bytes:
    """Any change to the kernels or to the host code voids all that is kept."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".metal", ".h"):
            digest.update(path.read_bytes())
    return digest.digest()
