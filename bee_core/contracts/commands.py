"""Commands of the `bee` program."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from .options import Option, Settings


@attrs.frozen
class Command:
    name: str  # One word, or two with a space between them.
    summary: str
    run: Callable[[Settings], int]  # Returns the exit status. Import heavy things inside it.
    # Its own. A first flag without dashes is positional.
    options: tuple[Option, ...] = attrs.field(default=(), kw_only=True)
    # It also takes every option of `Engine.load`.
    loads_engine: bool = attrs.field(default=False, kw_only=True)
    # For the first screen of its help: whole command lines, and the flags that most people need.
    examples: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    common: tuple[str, ...] = attrs.field(default=(), kw_only=True)
