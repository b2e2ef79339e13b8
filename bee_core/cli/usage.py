"""What `--help` prints."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence

from ..contracts.commands import Command
from ..contracts.options import Option, switch


def overview(commands: Iterable[Command]) -> str:
    return "\n".join(
        [
            "usage: bee COMMAND [options]\n",
            *(f"  {command.name:<14}{command.summary}" for command in commands),
            "\n`bee COMMAND --help` lists a command's options; `bee --version` names the release.",
        ]
    )


def of_command(command: Command, options: Sequence[Option]) -> str:
    words = [
        option.name.upper() + "..." * option.repeatable for option in options if option.positional
    ]
    parser = argparse.ArgumentParser(
        usage=" ".join(["bee", command.name, *words, "[options]"]),
        description=command.summary,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32),
        add_help=False,
    )
    groups: dict[str, list[Option]] = {}
    for option in options:
        title = "this command" if option in command.options else option.group
        groups.setdefault(title, []).append(option)
    for title, members in groups.items():
        group = parser.add_argument_group(title)
        for option in members:
            summary = (option.help + _default(option)).replace("%", "%%")
            group.add_argument(option.name, metavar=_spellings(option), help=summary)
    return parser.format_help().rstrip()


def _spellings(option: Option) -> str:
    if option.positional:
        return option.name.upper()
    flags = ", ".join([*option.flags, *option.negations])
    if option.parse is switch:
        return flags
    return f"{flags} {'N' if isinstance(option.default, int | float) else 'X'}"


def _default(option: Option) -> str:
    default = option.default
    if option.parse is switch:
        return " (default: on)" if default else ""
    if default in (None, (), {}, ""):
        return ""
    if isinstance(default, tuple):
        return f" (default: {' '.join(map(repr, default))})"
    return f" (default: {default:g})" if isinstance(default, float) else f" (default: {default})"
