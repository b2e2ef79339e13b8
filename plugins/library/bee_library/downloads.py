"""Which files of the Hugging Face cache `bee models pull` brought. No others are Bee's to delete.

The record is `pulled.json` in Bee's folder for the repository: {"version": 1, "files": [...]},
with paths from the repository's folder in that cache.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from bee_core.files import cache_folder, replacing, resolved

VERSION = 1


def hub_cache() -> Path:
    from huggingface_hub import constants  # Late: most commands never look at a store.

    return resolved(constants.HF_HUB_CACHE)


def hub_folder(repository: str) -> Path:
    return hub_cache() / f"models--{repository.replace('/', '--')}"


def own_folder(repository: str) -> Path:
    return cache_folder() / "models" / repository.replace("/", "--")


def recorded(repository: str) -> set[Path]:
    """Where their bytes lie. A record that cannot be read claims nothing."""
    try:
        record = json.loads((own_folder(repository) / "pulled.json").read_bytes())
        names = record["files"] if record["version"] == VERSION else []
        return {hub_folder(repository) / name for name in names} & _contents(repository)
    except (OSError, ValueError, LookupError, TypeError):
        return set()


@contextlib.contextmanager
def recording(repository: str) -> Iterator[None]:
    """Claim the files that appear meanwhile, even if the block then fails."""
    before = _contents(repository)
    try:
        yield
    finally:
        if new := _contents(repository) - before:
            _record(repository, recorded(repository) | new)


def delete(repository: str, files: Iterable[Path]) -> None:
    """Those of them that are recorded, with the links that lead to them."""
    pulled = recorded(repository)
    doomed = pulled & {file.resolve() for file in files}
    for link in _links(repository):
        if link.resolve() in doomed and link not in doomed:
            link.unlink()
    for file in doomed:
        file.unlink()
    if doomed:
        _record(repository, pulled - doomed)


def _links(repository: str) -> list[Path]:
    return [path for path in hub_folder(repository).glob("snapshots/**/*") if path.is_file()]


def _contents(repository: str) -> set[Path]:
    """Bytes that lie elsewhere may be another repository's too."""
    files = {link.resolve() for link in _links(repository)}
    return {file for file in files if file.is_relative_to(hub_folder(repository))}


def _record(repository: str, files: set[Path]) -> None:
    names = sorted(file.relative_to(hub_folder(repository)).as_posix() for file in files)
    with replacing(own_folder(repository) / "pulled.json") as partial:
        partial.write_text(json.dumps({"version": VERSION, "files": names}))
