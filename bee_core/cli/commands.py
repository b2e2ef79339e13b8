"""Core's commands, offered through the same hook as a plugin's."""

from ..contracts.commands import Command
from ..hookspecs import hookimpl
from . import bench, convert, doctor, eval, plan, plugins, run


@hookimpl
def bee_commands() -> list[Command]:
    return [module.COMMAND for module in (run, plan, plugins, bench, eval, doctor, convert)]
