"""The folder of prompts. Each file is named by a digest of the tokens up to its end.

So prompts with a common beginning share its pages, and no file holds a prompt's text. The least
recently used files go first, and a prompt's pages always count as newer than the prompt.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bee_core import BeeError, ConfigError
from bee_core.contracts.arrays import Bytes
from bee_core.contracts.codec import PAGE_TOKENS
from bee_core.contracts.prompt_store import Keys, PromptStoreContext, SavedSlot, State
from bee_core.files import cache_folder
from bee_core.logs import get_logger

from . import records
from .identity import identity

log = get_logger("cache_disk")

_OURS = re.compile(r"([0-9a-f]{16})-(\d+)-[0-9a-f]{32}\.(page|prompt)(\.partial)?")
_HEADER_BYTES = 1024  # Allowed for beside a page's data,
_STATE_HEADER_BYTES = 65536  # and beside a state's.


class DiskStore:
    def __init__(self, context: PromptStoreContext) -> None:
        self._context = context
        self._limit: int = context.settings["cache_disk"] << 20
        self._folder = cache_folder() / "prompts"
        self._lengths: dict[str, int] = {}  # Of this engine's prompts, by their files' names.
        self._page_names: tuple[Keys | None, list[str]] = None, []  # Of the prompt in hand.
        self.automatic = self._limit > 0
        if self.automatic:
            self._start()

    @functools.cached_property
    def _identity(self) -> str:
        return identity(self._context)

    def longest(self, keys: Keys) -> int:
        known = self._lengths.copy()
        lengths = sorted({length for length in known.values() if length <= len(keys)})
        names = self._names(keys, lengths, "prompt")
        return max((known[name] for name in names if name in known), default=0)

    def reserve(self, keys: Keys, pages: int, state_bytes: int) -> list[int] | None:
        page_bytes, state_bytes = (
            self._context.page_bytes + _HEADER_BYTES,
            state_bytes + _STATE_HEADER_BYTES,
        )
        if (nbytes := pages * page_bytes + state_bytes) > self._limit:
            log.warning(
                f"A prompt of {len(keys)} tokens is not kept: it needs --cache-disk "
                f"{(nbytes >> 20) + 1} or more."
            )
            return None
        prompt, names = self._prompt_name(keys), self._pages_of(keys)[:pages]
        present = self._touch([prompt, *reversed(names)])
        lacking = [number for number, name in enumerate(names) if name not in present]
        if prompt in present and not lacking:
            self._lengths[prompt] = len(keys)  # Another process may have written it.
            return None
        self._make_room(len(lacking) * page_bytes + state_bytes, spared=present)
        return lacking

    def write_page(self, keys: Keys, number: int, data: Bytes) -> None:
        self._write(self._pages_of(keys)[number], data)

    def write_state(self, keys: Keys, state: State) -> None:
        self._write(name := self._prompt_name(keys), list(state))
        self._touch(reversed(self._pages_of(keys)))
        self._lengths[name] = len(keys)

    def read_state(self, keys: Keys) -> State:
        state: State = self._read(keys, name := self._prompt_name(keys))
        self._touch([name, *reversed(self._pages_of(keys))])
        return state

    def read_page(self, keys: Keys, number: int) -> Bytes:
        page: Bytes = self._read(keys, self._pages_of(keys)[number])
        return page

    def write_slot(self, path: Path, saved: SavedSlot) -> None:
        contents = saved.keys, [(length, list(state)) for length, state in saved.states.items()]
        records.write(path, self._identity, contents, saved.pages)

    def read_slot(self, path: Path) -> SavedSlot:
        (keys, states), pages = records.read(path, self._identity)
        return SavedSlot(keys, dict(states), pages)

    def _start(self) -> None:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"--cache-disk cannot use {self._folder}: {error.strerror}. Set BEE_CACHE to a "
                "folder that you may write to."
            ) from None
        self._make_room(0)
        prompts = [match for match, _ in self._files() if match[0].endswith(".prompt")]
        self._lengths = {each[0]: int(each[2]) for each in prompts if each[1] == self._identity}
        if prompts and not self._lengths:
            log.warning(
                f"The prompts in {self._folder} are ignored: they were saved with another model, "
                "cache type, drafter or backend."
            )

    def _write(self, name: str, contents: object) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # The user may have cleared it.
        records.write(self._folder / name, name, contents)

    def _read(self, keys: Keys, name: str) -> Any:
        try:
            return records.read(self._folder / name, name)[0]
        except BeeError as fault:
            self._remove(name)
            self._remove(self._prompt_name(keys))
            raise BeeError(
                f"A prompt on disk is ignored, and will be saved anew. {fault}"
            ) from None

    def _names(self, keys: Keys, lengths: Iterable[int], kind: str) -> Iterator[str]:
        """Of the files that end at these lengths, which ascend."""
        digest, done = hashlib.sha256(), 0
        for length in lengths:
            digest.update(np.ascontiguousarray(keys[done:length], "<i8").data)
            done = length
            yield f"{self._identity}-{length}-{digest.hexdigest()[:32]}.{kind}"

    def _prompt_name(self, keys: Keys) -> str:
        return next(self._names(keys, [len(keys)], "prompt"))

    def _pages_of(self, keys: Keys) -> list[str]:
        if self._page_names[0] is not keys:
            ends = range(PAGE_TOKENS, len(keys) + 1, PAGE_TOKENS)
            self._page_names = keys, list(self._names(keys, ends, "page"))
        return self._page_names[1]

    def _touch(self, names: Iterable[str]) -> set[str]:
        """Mark files as used, each later than the one before. Returns those that exist."""
        present, now = set(), time.time_ns()
        for order, name in enumerate(names):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(now, now + 1000 * order))
                present.add(name)
        return present

    def _files(self) -> Iterator[tuple[re.Match[str], os.stat_result]]:
        for path in self._folder.glob("*"):
            if match := _OURS.fullmatch(path.name):
                with contextlib.suppress(OSError):  # Another process has just removed it.
                    yield match, path.stat()

    def _make_room(self, nbytes: int, spared: Iterable[str] = ()) -> None:
        files = sorted((stat.st_mtime_ns, match[0], stat.st_size) for match, stat in self._files())
        excess, spared = nbytes + sum(size for *_, size in files) - self._limit, set(spared)
        for _, name, size in files:
            if excess > 0 and name not in spared:
                self._remove(name)
                excess -= size

    def _remove(self, name: str) -> None:
        self._lengths.pop(name, None)
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()
