"""Core's commands, offered through the same hook as a plugin's."""

import importlib.util

from ..contracts.commands import Command
from ..hookspecs import hookimpl

NAMES = ("run", "plan", "plugins", "bench", "eval", "doctor", "convert")


@hookimpl
def bee_commands() -> list[Command]:
    modules = [f"bee_core.cli.{name}" for name in NAMES]
    return [importlib.import_module(m).COMMAND for m in modules if importlib.util.find_spec(m)]
