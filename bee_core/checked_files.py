"""Cached results on disk, behind a checksum: what reads them would trust whatever they hold."""

import hashlib
from pathlib import Path

from .loading.whole_files import replacing

_DIGEST_BYTES = 32


def read(path: Path) -> bytes:
    """What was written, or nothing if the file is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == digest else b""


def write(path: Path, data: bytes) -> None:
    """Raises BeeError if the file cannot be written."""
    with replacing(path) as partial:
        partial.write_bytes(hashlib.sha256(data).digest() + data)
