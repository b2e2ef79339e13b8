"""Downloads that go on where they stopped, which the hub's client does not offer.

The bytes go to the blob that the client keeps for the file. It then finds the file cached.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

_SUFFIX = ".bee.incomplete"  # Other tools' parts may have been written out of order.
_ABANDONED_SECONDS = 7 * 24 * 3600


def storage_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))


def fetch_blob(repository: str, name: str, revision: str | None, bar: Any) -> None:
    """Does nothing for a file that plain HTTP cannot bring, which is left to the client."""
    url = hf_hub_url(repository, name, revision=revision)
    described = get_hf_file_metadata(url)
    etag, size = described.etag or "", described.size or 0
    if not etag.isalnum() or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    storage = storage_folder(repository)
    blob, locks = storage / "blobs" / etag, storage.parent / ".locks" / storage.name
    for folder in (blob.parent, locks):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(locks / f"{etag}.lock"):  # The client's own, so other tools wait too.
        if not blob.exists():
            part = _claim_part(blob, size)
            with part.open("ab") as file:
                http_get(
                    url,
                    file,
                    resume_size=file.tell(),
                    headers=build_hf_headers(),
                    expected_size=size,
                    tqdm_class=bar,
                )
            part.replace(blob)
        _remove_orphans(blob)


def _claim_part(blob: Path, size: int) -> Path:
    """The longest earlier part, under a new name: some file systems do not honour the lock."""
    part = blob.with_name(f"{blob.name}.{secrets.token_hex(4)}{_SUFFIX}")
    sizes = {each: each.stat().st_size for each in blob.parent.glob(f"{blob.name}.*{_SUFFIX}")}
    if usable := [each for each in sizes if sizes[each] <= size]:
        max(usable, key=sizes.__getitem__).rename(part)
    return part


def _remove_orphans(blob: Path) -> None:
    """Parts of this file, and those of the repository's others that nobody came back for."""
    for part in blob.parent.glob("*.incomplete"):
        with contextlib.suppress(FileNotFoundError):  # Its writer has just finished.
            abandoned = time.time() - part.stat().st_mtime > _ABANDONED_SECONDS
            if abandoned or part.name.startswith(f"{blob.name}."):
                part.unlink()
