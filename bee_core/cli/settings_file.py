"""The user's own defaults: a TOML file whose keys are flags without their dashes."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from ..contracts.errors import ConfigError
from ..files import expanded, read_text


def find() -> Path | None:
    if chosen := os.environ.get("BEE_SETTINGS"):
        return expanded(chosen)
    usual = platformdirs.user_config_path("bee") / "settings.toml"
    return usual if os.path.lexists(usual) else None


def read(path: Path, commands: Collection[str]) -> dict[str, list[str]]:
    """The words of each command's table, and under "" those that stand before any table."""
    try:
        document = tomllib.loads(read_text(str(path)))
    except tomllib.TOMLDecodeError as fault:
        raise ConfigError(f'{path} is not TOML: {fault}. Write lines as ctk = "q8_0".') from None
    tables = {name: document.pop(name) for name in commands if isinstance(document.get(name), dict)}
    return {name: _words(table) for name, table in {"": document, **tables}.items()}


def _words(table: Mapping[str, Any]) -> list[str]:
    return [
        f"--{key.lstrip('-')}={item if isinstance(item, str) else json.dumps(item, default=str)}"
        for key, value in table.items()
        for item in (value if isinstance(value, list) else [value])
    ]
