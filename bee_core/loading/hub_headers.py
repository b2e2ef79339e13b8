"""A repository for `bee plan`: its weight files are their headers, and a hole of the right size."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ..contracts.errors import ModelError
from .gguf_header import read_header
from .hub_client import Repository
from .model_files import MAX_HEADER_BYTES

_FIRST_BYTES = 1 << 16


class HollowRepository(Repository):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self._folder = folder

    def _download(self, name: str) -> Path:
        path = self._folder / name
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(
            whole := try_to_load_from_cache(self.name, name, revision=self._revision), str
        ):
            path.symlink_to(Path(whole).absolute())
        elif path.suffix.lower() not in (".gguf", ".safetensors"):
            self._fetch_start(name, path, MAX_HEADER_BYTES)
        else:
            count = _FIRST_BYTES  # Nothing says how long a GGUF's header is.
            while self._fetch_start(name, path, count) > count and not _has_header(path, count):
                count *= 4
        return path

    def _fetch_start(self, name: str, path: Path, count: int) -> int:
        """Write the first `count` bytes, and return the size of the whole."""
        url = hf_hub_url(self.name, name, revision=self._revision)
        headers = build_hf_headers() | {
            "Range": f"bytes=0-{count - 1}",
            "Accept-Encoding": "identity",
        }
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as reply:
            hf_raise_for_status(reply)
            stated = reply.headers.get("content-range") or reply.headers.get("content-length", "")
            with path.open("wb") as file:
                for chunk in reply.iter_bytes():
                    file.write(chunk)
                    if file.tell() >= count:  # A server may ignore the range.
                        break
                return file.truncate(int(stated.rpartition("/")[2] or file.tell()))


def _has_header(path: Path, count: int) -> bool:
    """Also where more bytes would not help: opening the file then says what is wrong."""
    with path.open("rb") as file:
        start = file.read(8)
        if count >= MAX_HEADER_BYTES or not start.startswith(b"GGUF"):
            return not count < 8 + int.from_bytes(start, "little") <= MAX_HEADER_BYTES
        try:
            file.seek(0)
            read_header(path, file, path.stat().st_size)
        except ModelError:
            return False
    return True
