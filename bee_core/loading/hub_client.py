"""One Hugging Face repository. Files go to the cache that other tools share.

Importing this module is slow, so a warm start does not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from .. import progress
from ..contracts.errors import ModelError
from ..logs import get_logger

log = get_logger("loading")

_LISTING_SECONDS = 20
_SMALLEST_SHOWN = 1 << 20


class Repository:
    """The files of a repository's main branch. Offline, those that were downloaded earlier."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._offline: Path | None = None
        with self._explained():
            try:
                # One revision throughout, so that parts and shards belong together.
                info = HfApi().model_info(name, timeout=_LISTING_SECONDS)
                self._revision, files = info.sha, [file.rfilename for file in info.siblings or ()]
            except Exception as error:
                self._offline = None if _status(error) in (401, 403, 404) else self._snapshot()
                if self._offline is None:
                    raise
                log.warning(f"Hugging Face cannot be reached. Using the files of {name} on disk.")
                found = filter(Path.is_file, self._offline.rglob("*"))
                files = [path.relative_to(self._offline).as_posix() for path in found]
        self.files = sorted(filter(_stays_inside, files))

    @property
    def offline(self) -> bool:
        return self._offline is not None

    def download(self, names: Sequence[str]) -> list[Path]:
        """Where these files are, once each is whole."""
        if missing := [name for name in names if name not in self.files]:
            where = "the files on disk of " if self._offline else ""
            raise ModelError(f"{missing[0]!r} is not among {where}{self.name}. Choose another.")
        if self._offline:
            return [self._offline / name for name in names]
        with self._explained():
            return [self._download(name) for name in names]

    def _download(self, name: str) -> Path:
        with contextlib.ExitStack() as stack:
            bar: Any = _bar_class(f"Downloading {PurePosixPath(name).name}", stack)
            path = hf_hub_download(self.name, name, revision=self._revision, tqdm_class=bar)
        return Path(path)

    def _snapshot(self) -> Path | None:
        folder = Path(constants.HF_HUB_CACHE)
        snapshots = folder.glob(f"models--{self.name.replace('/', '--')}/snapshots/*")
        return max(snapshots, key=lambda path: path.stat().st_mtime, default=None)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its transports and their errors vary with the version.
            raise ModelError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms on its Hugging Face page, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if _status(error) in (401, 403, 404):
            return (
                f"{self.name} was not found on Hugging Face, or access was refused. Check the "
                "name; for a private repository, run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{self.name} is not on disk, and HF_HUB_OFFLINE is set. Unset it to download."
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
            return f"Cannot save {self.name}: {error.strerror}. Make room, or move HF_HOME."
        cause = f"HTTP {_status(error)}" if _status(error) else str(error).partition("\n")[0][:100]
        return (
            f"Cannot download {self.name} ({cause or type(error).__name__}). "
            "Check the connection and try again, or pass a local file with -m."
        )


def _status(error: BaseException | None) -> int | None:
    if isinstance(error, errors.HfHubHTTPError):
        return int(error.response.status_code)
    return _status(error.__cause__) if error else None


def _stays_inside(name: str) -> bool:
    return name.isprintable() and not name.startswith("/") and ".." not in name.split("/")


def _bar_class(label: str, stack: contextlib.ExitStack) -> type:
    """A silent tqdm, which is what the hub reports to, that moves Bee's bar instead."""

    class Bar(tqdm):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, disable=True)  # type: ignore[no-untyped-call]
            self._advance: Callable[[float], None] = lambda amount: None
            if total is None or total >= _SMALLEST_SHOWN:
                self._advance = stack.enter_context(progress.bar(label, total, in_bytes=True))
                self._advance(initial)

        def update(self, n: float = 1) -> None:
            self._advance(n)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Having this method stops the hub from opening a second bar for network bytes."""

        set_transfer_postfix_str = update_transfer

    return Bar
