"""What checks and timings have found on this machine: a line in a file for each subject.

A failure is never kept, so it is always said aloud. A file's name covers this package's own text,
so no other version of it reads the file.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

from bee_core.contracts.errors import BeeError
from bee_core.files import cache_folder, replacing


def read(subject: str) -> str | None:
    with contextlib.suppress(OSError):
        return _path(subject).read_text() or None
    return None


def write(subject: str, text: str) -> None:
    # Without a cache folder, the work is done at every load.
    with contextlib.suppress(BeeError), replacing(_path(subject)) as partial:
        partial.write_text(text)


def _path(subject: str) -> Path:
    return cache_folder() / "metal" / hashlib.sha256(_own_digest() + subject.encode()).hexdigest()


@functools.cache
def _own_digest() -> bytes:
    """Any change to the kernels or to the host code voids all that is kept."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".metal", ".h"):
            digest.update(path.read_bytes())
    return digest.digest()
