"""Commands of the `bee` program."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from .options import Option, Settings


@attrs.frozen
class Command:
    name: str  # One word, or two as in "dflash train".
    summary: str
    run: Callable[[Settings], int]  # Returns the exit status. Import heavy things inside it.
    options: tuple[Option, ...] = ()  # Its own. A first flag without dashes is positional.
    loads_engine: bool = False  # It also takes every option of `Engine.load`.
