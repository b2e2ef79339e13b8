"""One Hugging Face repository. Files go to the cache that other tools share.

Importing this module is slow, so a warm start does not.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from .. import progress
from ..contracts.errors import ModelError
from ..logs import get_logger
from .hub_resume import fetch_blob, storage_folder

log = get_logger("loading")

_LISTING_SECONDS = 20
_SMALLEST_SHOWN = 1 << 20
_RATE_LIMITED = 429
_RETRIES = 3
_LONGEST_WAIT = 300  # The hub counts requests in windows of five minutes.

T = TypeVar("T")


class Repository:
    """The files of a repository's main branch. Offline, those that were downloaded earlier."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._offline: Path | None = None
        with self._explained():
            try:
                # One revision throughout, so that parts and shards belong together.
                info = _patiently(lambda: HfApi().model_info(name, timeout=_LISTING_SECONDS))
                self._revision, files = info.sha, [file.rfilename for file in info.siblings or ()]
            except Exception as error:
                self._offline = None if _status(error) in (401, 403, 404) else self._snapshot()
                if self._offline is None:
                    raise
                _warn_offline(name)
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
            return [_patiently(partial(self._download, name)) for name in names]

    def _download(self, name: str) -> Path:
        with contextlib.ExitStack() as stack:
            bar: Any = _bar_class(f"Downloading {PurePosixPath(name).name}", stack)
            if not try_to_load_from_cache(self.name, name, revision=self._revision):
                fetch_blob(self.name, name, self._revision, bar)
            path = hf_hub_download(self.name, name, revision=self._revision, tqdm_class=bar)
        return Path(path)

    def _snapshot(self) -> Path | None:
        snapshots = storage_folder(self.name).glob("snapshots/*")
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
        if _status(error) == _RATE_LIMITED:
            return (
                f"Cannot download {self.name}: Hugging Face's rate limit was reached. Try again in "
                "a few minutes, or raise the limit with `hf auth login` or HF_TOKEN."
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


@cache  # One start asks for the model, and then for each kind of companion.
def _warn_offline(name: str) -> None:
    log.warning(f"Hugging Face cannot be reached. Using the files of {name} on disk.")


def _patiently(ask: Callable[[], T]) -> T:
    """Wait out a rate limit, for as long as the hub says that it lasts."""
    for attempt in range(_RETRIES):
        try:
            return ask()
        except Exception as error:
            if _status(error) != _RATE_LIMITED:
                raise
            if (seconds := _advised_wait(_response(error).headers) or 2**attempt) > _LONGEST_WAIT:
                raise
        log.warning(f"Hugging Face's rate limit was reached. Trying again in {seconds} s.")
        time.sleep(seconds)
    return ask()


def _advised_wait(headers: Mapping[str, str]) -> int | None:
    """From `Retry-After: 55`, or the hub's `RateLimit: "api";r=0;t=55`."""
    plain = re.fullmatch(r"(\d{1,9})", headers.get("retry-after", ""))
    found = plain or re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", ""))
    return int(found[1]) if found else None


def _response(error: BaseException | None) -> Any:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response
    return _response(error.__cause__) if error else None


def _status(error: BaseException) -> int | None:
    response = _response(error)
    return None if response is None else int(response.status_code)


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
