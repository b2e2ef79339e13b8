"""From a command line and LLAMA_ARG_* variables to settings."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch
from ..plugins.registry import Registry
from ..plugins.settings import OptionTable
from . import terminal, usage
from .llama_flags import FOREIGN

VARIABLE_PREFIX = "LLAMA_ARG_"
HELP_FLAGS = ("-h", "--help", "--usage")


class Arguments:
    """One command's flags. `notices` collects what the user should hear once logging is set up.

    argparse only lays out the help: it would misread `-p -x`, and take `-ngl` for `-n gl`.
    """

    def __init__(self, registry: Registry, command: Command) -> None:
        self.notices: list[str] = []
        self._registry = registry
        self._command = command
        self._options = _options(registry, command)
        self._by_flag = {
            flag: option for option in self._options for flag in (*option.flags, *option.negations)
        }
        self._see_help = f"See `bee {command.name} --help`."

    def parse(self, words: Sequence[str], environment: Mapping[str, str]) -> Settings:
        """Like argparse, it prints the help and raises SystemExit if that is asked for."""
        given = self._from_words(words)
        inherited = self._from_environment(environment) if self._command.loads_engine else {}
        table = OptionTable(self._options)
        return table.resolve(given, table.resolve(inherited))

    def _from_words(self, words: Sequence[str]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        loose: list[str] = []
        rest = deque(words)
        while rest:
            word = rest.popleft()
            flag, equals, value = word.partition("=")
            flag, attached = flag.replace("_", "-"), [value] if equals else []
            if word == "--":
                loose += rest
                break
            if word == "-" or not word.startswith("-"):
                loose.append(word)
            elif word in HELP_FLAGS:
                print(usage.of_command(self._command, self._options), flush=True)
                raise SystemExit(0)
            elif option := self._by_flag.get(flag):
                if option.parse is switch:
                    given[option.name] = _switched(option, flag, attached, rest)
                elif option.repeatable:
                    given.setdefault(option.name, []).append(_value(flag, attached, rest))
                else:
                    given[option.name] = _value(flag, attached, rest)
            elif flag in FOREIGN and self._command.loads_engine:
                self._foreign(flag, attached or _foreign_values(flag, rest))
            else:
                advice = self._registry.way_out(flag, self._by_flag) or self._see_help
                raise ConfigError(f"Unknown flag {flag!r:.60}. {advice}")
        return given | self._by_place(loose)

    def _by_place(self, words: list[str]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for option in (option for option in self._options if option.positional):
            if not words:
                raise ConfigError(f"{option.name.upper()} is missing: {option.help}.")
            given[option.name], words = (words, []) if option.repeatable else (words[0], words[1:])
        if words:
            model = words[0].endswith(".gguf") and "-m" in self._by_flag
            advice = "Name a model with -m." if model else "Put quotes round a value with spaces."
            raise ConfigError(f"{words[0]!r:.80} follows no flag. {advice} {self._see_help}")
        return given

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
    """A flag goes to the command's own option first, then to the log's, then to the engine's."""
    engine = list(registry.options.values()) if command.loads_engine else []
    logging = _without_flags_of(command.options, terminal.OPTIONS)
    return [*command.options, *_without_flags_of([*command.options, *logging], engine), *logging]


def _without_flags_of(winners: Sequence[Option], options: Sequence[Option]) -> list[Option]:
    taken = {flag for option in winners for flag in option.flags}
    return [
        attrs.evolve(option, flags=tuple(flag for flag in option.flags if flag not in taken))
        for option in options
        if option.flags[0] not in taken
    ]


def _value(flag: str, attached: list[str], rest: deque[str]) -> str:
    if not attached and not rest:
        raise ConfigError(f"{flag} needs a value after it.")
    return attached[0] if attached else rest.popleft()


def _foreign_values(flag: str, rest: deque[str]) -> list[str]:
    """Older releases take `-fa` bare, and the flag after it must not be lost as its value."""
    values: list[str] = []
    while len(values) < FOREIGN[flag].values and rest and not re.match(r"--?[a-z]", rest[0]):
        values.append(rest.popleft())
    return values


def _switched(option: Option, flag: str, attached: list[str], rest: deque[str]) -> bool:
    stated = attached or (rest and rest[0] in ("on", "off"))  # As in `--fit off`.
    value = _value(flag, attached, rest) if stated else "on"
    try:
        return switch(value) != (flag in option.negations)
    except ValueError as fault:
        raise ConfigError(f"{flag} got {value!r:.60}: {fault}.") from None
