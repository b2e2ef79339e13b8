"""The user's own defaults: a TOML file whose keys are flags without their dashes."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from ..contracts.errors import ConfigError
from ..contracts.options import Option
from ..files import expanded, read_text

OptionOf = Callable[[str], Option | None]  # By its flag, if the command in use has it.


def find() -> Path | None:
    if chosen := os.environ.get("BEE_SETTINGS"):
        return expanded(chosen)
    usual = platformdirs.user_config_path("bee") / "settings.toml"
    return usual if os.path.lexists(usual) else None


def read(path: Path, commands: Collection[str], option_of: OptionOf) -> dict[str, list[str]]:
    """The words of each command's table, and under "" those that stand before any table."""
    try:
        document = tomllib.loads(read_text(str(path)))
    except tomllib.TOMLDecodeError as fault:
        raise ConfigError(f'{path} is not TOML: {fault}. Write lines as ctk = "q8_0".') from None
    tables = {name: document.pop(name) for name in commands if isinstance(document.get(name), dict)}
    for name, value in document.items():
        # A flag that takes JSON may be written as a table too. Its name has dashes.
        if isinstance(value, dict) and name.isalpha() and not option_of(f"--{name}"):
            raise ConfigError(
                f"{path} has a table [{name}], which is no command. Name it for one, such as "
                "[run] or [serve], or put its lines before any table."
            )
    return {name: _words(table, option_of) for name, table in {"": document, **tables}.items()}


def _words(table: Mapping[str, Any], option_of: OptionOf) -> list[str]:
    words = []
    for key, value in table.items():
        flag = f"--{key.lstrip('-')}"
        option = option_of(flag)
        repeated = isinstance(value, list) and option is not None and option.repeatable
        words += [f"{flag}={_spelt(item)}" for item in (value if repeated else [value])]
    return words


def _spelt(value: Any) -> str:
    """As on a command line, where a list of names has commas between them."""
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return ",".join(map(_spelt, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)
