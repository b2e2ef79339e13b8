"""Moving checkpoints between the prompt cache and a plugin's store, without stalling replies.

The stepping thread copies one page at a time, and a worker thread does the store's part. A transfer
is a generator that yields each future that it waits for.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, cast
from weakref import WeakSet

import numpy as np

from ..contracts.backend import PAGE_ACCESS, PageAccess
from ..contracts.errors import ConfigError, RequestError
from ..contracts.prompt_store import Keys, PromptStore, PromptStoreContext, SavedSlot, State
from ..logs import get_logger
from ..planning.assembly import Assembly
from .generation import Generation
from .prompt_cache import WORTH_A_CHECKPOINT, Checkpoint, PromptCache
from .target import Slot, Target

log = get_logger("engine")

TRANSFER_SECONDS = 0.02  # Of a step that has nothing else to do, or when a request is waiting.

Transfer = Generator[Future[Any], None, None]


class Archive:
    def __init__(self, store: PromptStore, target: Target, cache: PromptCache) -> None:
        self.automatic = store.automatic
        self._store = store
        self._target = target
        self._pages = cast(PageAccess, target.runner)
        self._cache = cache
        self._worker = ThreadPoolExecutor(1, "bee-prompts")
        self._unsaved: deque[Checkpoint] = deque()
        self._loads: dict[Generation, Keys] = {}  # Before any saving, and in order.
        self._looked_up: WeakSet[Generation] = WeakSet()
        self._transfer: Transfer | None = None
        self._awaited: Future[Any] | None = None

    @classmethod
    def open(cls, assembly: Assembly, target: Target, cache: PromptCache) -> Archive | None:
        blueprint = assembly.fitted.blueprint
        registry = blueprint.sources.registry
        if (kind := next(iter(registry.prompt_stores.values()), None)) is None:
            return None
        context = PromptStoreContext(
            settings=blueprint.settings,
            programs=[part.program for part in blueprint.parts],
            strategies=list(blueprint.strategies),
            device=assembly.description,
            versions={plugin.name: plugin.version for plugin in registry.plugins},
            page_bytes=blueprint.program.page_bytes(),
        )
        store = kind.open(context)
        if PAGE_ACCESS in blueprint.features:
            return cls(store, target, cache)
        if store.automatic:
            raise ConfigError(
                f"The {blueprint.backend.name} backend cannot copy its pages, so prompts cannot be "
                "kept on disk. Leave out --cache-disk."
            )
        return None

    @property
    def busy(self) -> bool:
        return bool(self._transfer or self._loads or self._unsaved)

    def keep(self, checkpoint: Checkpoint) -> None:
        # One that the cache has dropped must not live on in this queue.
        self._unsaved = deque(each for each in self._unsaved if each in self._cache.checkpoints)
        if self.automatic and len(checkpoint.keys) >= WORTH_A_CHECKPOINT:
            self._unsaved.append(checkpoint)

    def is_loading(self, generation: Generation, keys: Keys) -> bool:
        """Whether a request should wait for a longer prefix from the store. It is asked once."""
        if self.automatic and generation not in self._looked_up:
            self._looked_up.add(generation)
            if self._gains(kept := keys[: self._store.longest(keys[:-1])], keys):
                self._loads[generation] = kept
        return generation in self._loads

    def work(self, idle: bool) -> None:
        """Go on with the transfers for a moment. A reply is held up only for another's sake."""
        deadline = time.monotonic() + (TRANSFER_SECONDS if idle or self._loads else 0)
        while self.busy:
            left = deadline - time.monotonic()
            if self._awaited and wait([self._awaited], max(left, 0)).not_done:
                return
            self._transfer = self._transfer or self._next_transfer()
            try:
                self._awaited = next(self._transfer, None)
            except Exception as fault:  # It costs a request nothing but time.
                log.warning(str(fault))
                self._awaited = None
            if self._awaited is None:
                self._transfer = None
            if left <= 0:
                return

    def close(self) -> None:
        """Finish saving, so that the next start finds every prompt."""
        while self.busy:
            self.work(idle=True)
        self._worker.shutdown()

    def save_slot(self, slot: Slot, path: Path) -> int:
        checkpoints = self._cache.copy_of(slot)
        states = {len(each.keys): each.state for each in checkpoints}
        last = checkpoints[-1] if checkpoints else None
        keys, ids = (last.keys, last.pages) if last else (np.empty(0, np.int64), [])
        self._store.write_slot(path, SavedSlot(keys, states, map(self._pages.read_page, ids)))
        return len(keys)

    def restore_slot(self, slot: Slot, path: Path) -> int:
        saved, cache = self._store.read_slot(path), self._cache
        fits = len(saved.keys) < self._target.limits.context and cache.fits(saved.keys, False)
        if not fits:
            raise RequestError(
                f"{path.name} holds {len(saved.keys)} tokens, for which the context has no room. "
                "Let other requests finish, or raise --ctx-size."
            )
        ids = cache.borrow(len(saved.keys))
        try:
            pages = iter(saved.pages)
            for page in ids:
                if (data := next(pages, None)) is None:
                    raise RequestError(f"{path.name} is damaged: it ends too soon.")
                self._pages.write_page(page, data)
            checkpoints = [
                self._checkpoint(saved.keys[:length], ids, state)
                for length, state in saved.states.items()
            ]
            cache.fill(slot, checkpoints)
        finally:
            cache.give_back(ids)
        return len(saved.keys)

    def _gains(self, kept: Keys, keys: Keys) -> bool:
        worth = len(kept) and len(kept) >= self._cache.reusable(keys) + WORTH_A_CHECKPOINT
        return bool(worth and self._cache.room and self._cache.fits(keys, False))

    def _next_transfer(self) -> Transfer:
        return self._load(next(iter(self._loads))) if self._loads else self._save()

    def _save(self) -> Transfer:
        checkpoint, store = self._unsaved.popleft(), self._store
        keys, state = checkpoint.keys, checkpoint.state
        nbytes = sum(part.nbytes for part in state if part is not None)
        yield (lacking := self._worker.submit(store.reserve, keys, len(checkpoint.pages), nbytes))
        if (numbers := lacking.result()) is None:
            return
        for number in numbers:
            if checkpoint not in self._cache.checkpoints:
                return  # Its pages may be another's by now.
            if self._loads:
                self._unsaved.appendleft(checkpoint)
                return
            data = self._pages.read_page(checkpoint.pages[number])
            yield (writing := self._worker.submit(store.write_page, keys, number, data))
            writing.result()
        yield (writing := self._worker.submit(store.write_state, keys, state))
        writing.result()

    def _load(self, generation: Generation) -> Transfer:
        keys, cache, ids = self._loads[generation], self._cache, list[int]()
        try:
            if generation.done or not self._gains(keys, generation.keys()):
                return
            ids = cache.borrow(len(keys))
            yield (state := self._worker.submit(self._store.read_state, keys))
            checkpoint = self._checkpoint(keys, ids, state.result())
            for number, page in enumerate(checkpoint.pages):
                yield (reading := self._worker.submit(self._store.read_page, keys, number))
                if generation.done or not cache.has_lent(ids):
                    return
                self._pages.write_page(page, reading.result())
            if cache.has_lent(ids):
                cache.add(checkpoint)
        finally:
            cache.give_back(ids)
            del self._loads[generation]

    def _checkpoint(self, keys: Keys, ids: list[int], state: State) -> Checkpoint:
        return Checkpoint(keys.copy(), ids[: self._target.settled_pages(len(keys))], state)
