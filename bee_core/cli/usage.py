"""What `--help` prints."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence

from ..contracts.commands import Command
from ..contracts.options import Option, switch

# The engine's flags that the first screen shows, unless the command has a list of its own.
COMMON = ("--model", "--hf-repo", "--ctx-size", "--cache-type-k", "--cache-type-v", "--backend")


def overview(commands: Iterable[Command]) -> str:
    return "\n".join(
        [
            "usage: bee COMMAND [options]\n",
            *(f"  {command.name:<14}{command.summary}" for command in commands),
            "\n`bee COMMAND --help` shows how to use one; `bee --version` names the release.",
        ]
    )


def of_command(command: Command, options: Sequence[Option], everything: bool) -> str:
    """Without `everything`, one screen: examples, and the flags that most people need."""
    words = [
        option.name.upper() + "..." * option.repeatable for option in options if option.positional
    ]
    if command.loads_engine and not words:
        words = ["[MODEL]", "[PROMPT]"] if command.name == "run" else ["[MODEL]"]
    shown = options if everything else _first_screen(command, options)
    more = f"`bee {command.name} --help-all` lists all {len(options)} options."
    parser = argparse.ArgumentParser(
        usage=" ".join(["bee", command.name, *words, "[options]"]),
        description="\n  ".join(
            [command.summary + ":" * bool(command.examples), *command.examples]
        ),
        epilog=None if everything else more,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 32),
        add_help=False,
    )
    groups: dict[str, list[Option]] = {}
    for option in shown:
        title = "this command" if option in command.options else option.group
        groups.setdefault(title if everything else "options", []).append(option)
    for title, members in groups.items():
        group = parser.add_argument_group(title)
        for option in members:
            summary = (option.help + _default(option)).replace("%", "%%")
            group.add_argument(option.name, metavar=_spellings(option, everything), help=summary)
    return parser.format_help().rstrip()


def _first_screen(command: Command, options: Sequence[Option]) -> list[Option]:
    own = [option.flags[0] for option in command.options]
    by_flag = {option.flags[0]: option for option in options}
    flags = command.common or (*COMMON * command.loads_engine, *own)
    return [by_flag[flag] for flag in dict.fromkeys(flags) if flag in by_flag]


def _spellings(option: Option, everything: bool) -> str:
    if option.positional:
        return option.name.upper()
    flags = ", ".join([*option.flags, *option.negations] if everything else option.flags[:2])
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
