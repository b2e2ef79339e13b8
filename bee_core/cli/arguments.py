"""From a command line and LLAMA_ARG_* variables to settings."""

from __future__ import annotations

import argparse
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch
from ..plugins.registry import Registry
from ..plugins.settings import OptionTable
from . import terminal
from .llama_flags import FOREIGN

VARIABLE_PREFIX = "LLAMA_ARG_"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class Arguments:
    """One command's flags. `notices` collects what the user should hear once logging is set up."""

    def __init__(self, registry: Registry, command: Command) -> None:
        self.notices: list[str] = []
        self._registry = registry
        self._command = command
        self._options = _options(registry, command)
        self._by_flag = {
            flag: option for option in self._options for flag in (*option.flags, *option.negations)
        }

    def parse(self, words: Sequence[str], environment: Mapping[str, str]) -> Settings:
        given = vars(self._parser().parse_args(self._joined(words)))
        inherited = self._from_environment(environment) if self._command.loads_engine else {}
        table = OptionTable(self._options)
        return table.resolve(given, table.resolve(inherited))

    def _parser(self) -> argparse.ArgumentParser:
        parser = _Parser(
            prog=f"bee {self._command.name}",
            usage=" ".join(
                [
                    "%(prog)s",
                    *(o.name.upper() for o in self._options if _positional(o)),
                    "[options]",
                ]
            ),
            description=self._command.summary,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        groups: dict[str, Any] = {}
        for option in self._options:
            title = "this command" if option in self._command.options else option.group
            group = groups[title] = groups.get(title) or parser.add_argument_group(title)
            shown = option.default not in (None, (), {}, "") and option.parse is not switch
            text = (option.help + f" (default: {option.default})" * shown).replace("%", "%%")
            if _positional(option):
                group.add_argument(option.name, help=text, nargs="+" if option.repeatable else None)
            elif option.parse is switch:
                group.add_argument(*option.flags, dest=option.name, action="store_true", help=text)
            else:
                action = "append" if option.repeatable else "store"
                group.add_argument(
                    *option.flags, dest=option.name, action=action, metavar="X", help=text
                )
            if option.negations:
                group.add_argument(*option.negations, dest=option.name, action="store_false")
        return parser

    def _joined(self, words: Sequence[str]) -> list[str]:
        """Tie each value to its flag, as argparse would misread `-p -x` and split `-ngl`."""
        rest, joined = deque(words), []
        while rest:
            word = rest.popleft()
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            if not word.startswith("-") or word in ("-", "-h", "--help"):
                joined.append(word)
            elif option := self._by_flag.get(flag):
                if option.parse is not switch:
                    joined.append(f"{option.flags[0]}={value if equals else _take(rest, flag)}")
                elif equals or (rest and rest[0] in ("on", "off")):  # As in `--fit off`.
                    joined += _switched(option, flag, value if equals else rest.popleft())
                else:
                    joined.append(flag)
            elif flag in FOREIGN and self._command.loads_engine:
                count = FOREIGN[flag].values
                self._foreign(
                    flag, [value] if equals else [_take(rest, flag) for _ in range(count)]
                )
            else:
                advice = self._registry.way_out(flag, self._by_flag)
                advice = advice or f"See `bee {self._command.name} --help`."
                raise ConfigError(f"Unknown flag {flag!r:.60}. {advice}")
        return joined

    def _foreign(self, flag: str, values: list[str], spelt: str = "") -> None:
        foreign, spelt = FOREIGN[flag], spelt or flag
        if foreign.refused(values):
            raise ConfigError(f"{' '.join([spelt, *values])} is not supported. {foreign.reason}.")
        reason = foreign.reason if foreign.harmless is None else "that is what Bee does anyway"
        self.notices.append(f"{spelt} has no effect: {reason}.")

    def _from_environment(self, environment: Mapping[str, str]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        named = {
            variable: option.flags[0] for option in self._options for variable in option.variables
        }
        for variable, value in environment.items():
            if not value or not (variable in named or variable.startswith(VARIABLE_PREFIX)):
                continue
            spelt = "--" + variable.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-")
            flag = named.get(variable, spelt)
            if option := self._by_flag.get(flag):
                name = flag[2:].replace("-", "_")
                try:
                    OptionTable([option]).resolve({name: value})
                except ConfigError as fault:
                    raise ConfigError(f"In the variable {variable}: {fault}") from None
                given[name] = value
            elif flag not in FOREIGN:
                self.notices.append(f"{variable} has no effect on `bee {self._command.name}`.")
            elif FOREIGN[flag].values or value.lower() not in ("0", "false", "off"):
                self._foreign(flag, [value] if FOREIGN[flag].values else [], variable)
        return given


def _options(registry: Registry, command: Command) -> list[Option]:
    """The command's own options win any flag or name that they share with the engine's."""
    options = [*command.options]
    taken = {flag for option in options for flag in option.flags}
    inherited = [*(registry.options.values() if command.loads_engine else ()), *terminal.OPTIONS]
    for option in inherited:
        if option.flags[0] not in taken:
            flags = tuple(flag for flag in option.flags if flag not in taken)
            options.append(attrs.evolve(option, flags=flags))
    return options


def _positional(option: Option) -> bool:
    return not option.flags[0].startswith("-")


def _take(rest: deque[str], flag: str) -> str:
    if not rest:
        raise ConfigError(f"{flag} needs a value after it.")
    return rest.popleft()


def _switched(option: Option, flag: str, value: str) -> list[str]:
    try:
        on = switch(value) != (flag in option.negations)
    except ValueError as fault:
        raise ConfigError(f"{flag} got {value!r:.60}: {fault}.") from None
    return list(option.flags[:1] if on else option.negations[:1])
