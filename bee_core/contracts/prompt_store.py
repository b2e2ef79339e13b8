"""Prompts that outlive an engine. Core copies their state; a store decides where it is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from .arrays import Bytes
from .backend import Snapshot
from .options import Settings
from .program import Program

Keys = NDArray[np.int64]  # A prompt's tokens, with a negative hash for each row of an image.
State = Sequence[Snapshot | None]  # The target's rolling state, then each strategy's.


@attrs.frozen(eq=False)
class SavedSlot:
    """A sequence, with its state at its end and perhaps at earlier lengths."""

    keys: Keys
    states: Mapping[int, State]  # By length, ascending.
    pages: Iterable[Bytes]  # In order. Each is copied only when it is asked for.


class PromptStore(Protocol):
    """A method that fails raises BeeError, which costs a request nothing but time.

    `longest` is called on the stepping thread, and must be quick. The other methods may block, and
    are called on other threads. Page n depends only on the keys up to its end, so prompts share it.
    """

    @property
    def automatic(self) -> bool:
        """Whether to keep every checkpoint. If not, only the methods for slots are called."""

    def longest(self, keys: Keys) -> int:
        """The length of the longest kept prompt that `keys` begins with, or 0."""

    def reserve(self, keys: Keys, pages: int, state_bytes: int) -> Sequence[int] | None:
        """Make room for a prompt, and list the pages that it lacks. None: do not write it."""

    def write_page(self, keys: Keys, number: int, data: Bytes) -> None: ...

    def write_state(self, keys: Keys, state: State) -> None:
        """It comes last, and completes the prompt."""

    def read_state(self, keys: Keys) -> State: ...

    def read_page(self, keys: Keys, number: int) -> Bytes: ...

    def write_slot(self, path: Path, saved: SavedSlot) -> None: ...

    def read_slot(self, path: Path) -> SavedSlot: ...


@attrs.frozen(eq=False, kw_only=True)
class PromptStoreContext:
    """All that decides what a saved prompt's bytes mean."""

    settings: Settings
    programs: Sequence[Program]  # The target's stages, then any drafter's and encoder's.
    strategies: Sequence[str]
    device: str
    versions: Mapping[str, str]  # Of the plugins.
    page_bytes: int


@attrs.frozen
class PromptStoreType:
    name: str
    open: Callable[[PromptStoreContext], PromptStore]  # Once for each engine.
