"""From a command line, LLAMA_ARG_* variables and the settings file to settings."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch
from ..contracts.stores import find_model
from ..files import expanded
from ..plugins.registry import Registry
from ..plugins.settings import OptionTable
from . import settings_file, terminal, usage
from .llama_flags import FOREIGN, RESPELT, VARIABLES

VARIABLE_PREFIX = "LLAMA_ARG_"
HELP_FLAGS = ("-h", "--help", "--usage")
SERVING = "serving"  # The group under which `bee plan` takes the flags of `bee serve`.
MODEL_OPTIONS = ("model", "hf_repo", "hf_file")
_REPOSITORY = re.compile(r"(https://)?(huggingface|hf)\.co/\S+|\w[\w.-]*/[\w.:-]+(?<!\.gguf)")
_TYPESET_FLAG = re.compile(r"[\u2010-\u2015\u2212]+([a-z][\w-]*)(=.*)?")  # As blogs print `--`.
# Options that say one thing in several ways. Stating one sets aside the settings file's others.
_RIVALS = (
    MODEL_OPTIONS,
    ("spec_draft_model", "spec_draft_hf"),
    ("chat_template", "chat_template_file"),
    ("system_prompt", "system_prompt_file", "raw"),
    ("json_schema", "json_schema_file", "grammar", "grammar_file"),
)


class _Use(NamedTuple):
    """One mention of an option."""

    option: Option
    value: Any
    words: tuple[str, ...]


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
        uses, loose = self._from_words(words)
        typed = _by_name([*uses, *self._by_place(loose, uses)])
        stated = typed
        if self._command.loads_engine:
            stated = _by_name(list(self._from_environment(environment))) | typed
            stated = self._from_file(stated) | stated
        settings = _checked(self._options, stated)
        spelt = {name: sum((use.words for use in uses), ()) for name, uses in stated.items()}
        return attrs.evolve(settings, words=spelt, implied=frozenset(stated.keys() - typed))

    def _from_words(self, words: Sequence[str]) -> tuple[list[_Use], list[str]]:
        """The options, and the words that follow no flag."""
        uses: list[_Use] = []
        loose: list[str] = []
        rest = deque(words)
        while rest:
            word = rest.popleft()
            flag, equals, value = word.partition("=")
            flag, attached = self._spelling(flag), [value] if equals else []
            if word == "--":
                loose += rest
                break
            if word == "-" or not word.startswith("-"):
                self._check_dashes(word)
                loose.append(word)
            elif word in (*HELP_FLAGS, "--help-all"):
                shown = usage.of_command(self._command, self._options, word == "--help-all")
                print(shown, flush=True)
                raise SystemExit(0)
            elif option := self._by_flag.get(flag):
                use = _use(option, flag, attached, rest)
                instead = RESPELT.get(use.words)
                uses += self._from_words(instead)[0] if instead else [use]
                uses += _further_files(option, flag, rest)
            elif flag in FOREIGN and self._command.loads_engine:
                uses += self._foreign(flag, attached or _foreign_values(flag, rest))
            else:
                raise self._unknown(flag)
        return uses, loose

    def _check_dashes(self, word: str) -> None:
        typeset = _TYPESET_FLAG.fullmatch(word)
        if typeset and (flag := self._spelling(f"--{typeset[1]}")) in {*self._by_flag, *FOREIGN}:
            raise ConfigError(f"{word!r:.60} begins with a typeset dash. Type it as {flag}.")

    def _unknown(self, flag: str) -> ConfigError:
        name = {"run": "serve", "serve": "run"}.get(self._command.name, "")
        if (other := self._registry.commands.get(name)) and flag in self._own_flags(other):
            return ConfigError(f"{flag} is a flag of `bee {name}`. Use that, or leave it out.")
        begun = [each for each in self._by_flag if each.startswith(f"{flag}-") and len(flag) > 4]
        advice = (
            f"Did you mean {begun[0]}?" if begun else self._registry.way_out(flag, self._by_flag)
        )
        return ConfigError(f"Unknown flag {flag!r:.60}. {advice or self._see_help}")

    def _own_flags(self, command: Command) -> set[str]:
        options = _own_options(self._registry, command)
        return {flag for option in options for flag in (*option.flags, *option.negations)}

    def _spelling(self, flag: str) -> str:
        """`--top_k` is `--top-k`, and `--ngl` is `-ngl`."""
        flag = flag.replace("_", "-")
        known = (each for each in (flag, flag[1:]) if each in self._by_flag or each in FOREIGN)
        return next(known, flag) if flag.startswith("--") else flag

    def _by_place(self, words: list[str], flagged: list[_Use]) -> Iterator[_Use]:
        for option in (option for option in self._options if option.positional):
            if not words:
                raise ConfigError(f"{option.name.upper()} is missing: {option.help}.")
            count = len(words) if option.repeatable else 1
            yield from (_Use(option, word, (word,)) for word in words[:count])
            words = words[count:]
        stated = {use.option.name for use in flagged}
        if self._command.name == "plan":  # It takes a whole line, as it was pasted.
            while words and re.fullmatch(r"(.*/)?(bee|run|serve|llama-server|llama-cli)", words[0]):
                stated.add(words.pop(0).rpartition("/")[2])
            of_a_server = any(use.option.group == SERVING for use in flagged)
            if of_a_server or stated & {"serve", "llama-server"}:
                yield _Use(self._by_flag["--serve"], True, ())
        lacks_model = self._command.loads_engine and not stated.intersection(MODEL_OPTIONS)
        if words and lacks_model and not self._is_question(words[0]):
            flag = "-hf" if self._is_repository(words[0]) else "-m"
            yield _Use(self._by_flag[flag], words[0], (flag, words[0]))
            words = words[1:]
        if words and self._command.name in ("run", "plan") and "prompt" not in stated:
            if file := next(filter(os.path.isfile, words), None):
                self.notices.append(f"The prompt has the name {file}. For its text, use -f {file}.")
            yield _Use(self._by_flag["-p"], " ".join(words), ("-p", " ".join(words)))
        elif words:
            model = words[0].endswith(".gguf") and "-m" in self._by_flag
            advice = "Name a model with -m." if model else "Put quotes round a value with spaces."
            raise ConfigError(f"{words[0]!r:.80} follows no flag. {advice} {self._see_help}")

    def _is_question(self, word: str) -> bool:
        """In `bee run "Why is that?"`, the settings file or a variable names the model."""
        wordy = self._command.name == "run" and " " in word and not word.endswith(".gguf")
        return wordy and not self._is_here(word)

    def _is_repository(self, name: str) -> bool:
        return bool(_REPOSITORY.fullmatch(name)) and not self._is_here(name)

    def _is_here(self, name: str) -> bool:
        stores = self._registry.stores.values()
        return os.path.lexists(expanded(name)) or find_model(stores, name) is not None

    def _foreign(self, flag: str, values: list[str], spelt: str = "") -> list[_Use]:
        foreign, spelt = FOREIGN[flag], spelt or flag
        if not foreign.values and values and values.pop().lower() in ("0", "false", "off"):
            return []
        if (instead := RESPELT.get((foreign.flags[0], *values))) is not None:
            return self._from_words(instead)[0]
        if variable := VARIABLES.get(foreign.flags[0]):
            os.environ[variable] = _value(flag, values, deque()) if foreign.values else "1"
            return []
        if foreign.refused(values):
            raise ConfigError(f"{' '.join([spelt, *values])} is not supported. {foreign.reason}.")
        reason = foreign.reason if foreign.harmless is None else "that is what Bee does anyway"
        self.notices.append(f"{spelt} has no effect: {reason}.")
        return []

    def _from_environment(self, environment: Mapping[str, str]) -> Iterator[_Use]:
        named = {
            variable: option.flags[0] for option in self._options for variable in option.variables
        }
        for variable, value in environment.items():
            if not value or not (variable in named or variable.startswith(VARIABLE_PREFIX)):
                continue
            spelt = "--" + variable.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-")
            flag = named.get(variable, spelt)
            if flag in self._by_flag:
                yield from self._from_elsewhere([f"{flag}={value}"], f"the variable {variable}")
            elif flag in FOREIGN:
                yield from self._foreign(flag, [value], variable)
            else:
                self.notices.append(f"{variable} has no effect on `bee {self._command.name}`.")

    def _from_file(self, typed: Mapping[str, object]) -> dict[str, list[_Use]]:
        if (path := settings_file.find()) is None:
            return {}
        commands = self._registry.commands
        tables = settings_file.read(path, commands, lambda f: self._by_flag.get(self._spelling(f)))
        # A line for all commands is passed over by those that lack its flag.
        theirs = set().union(*map(self._own_flags, commands.values())) - self._by_flag.keys()
        shared = [w for w in tables[""] if self._spelling(w.partition("=")[0]) not in theirs]
        own = tables.get("serve" if "serve" in typed else self._command.name, [])
        saved = _by_name(self._from_elsewhere(shared, str(path)))
        saved |= _by_name(self._from_elsewhere(own, str(path)))
        beaten = {name for rivals in _RIVALS if typed.keys() & rivals for name in rivals}
        return {name: uses for name, uses in saved.items() if name not in beaten}

    def _from_elsewhere(self, words: list[str], place: str) -> list[_Use]:
        """Words that the user did not just type, so that a fault must say where they stand."""
        try:
            uses = self._from_words(words)[0]
            _checked(self._options, _by_name(uses))
        except ConfigError as fault:
            raise ConfigError(f"In {place}: {fault}") from None
        return uses


def _by_name(uses: list[_Use]) -> dict[str, list[_Use]]:
    """An option's last use counts, unless it is repeatable."""
    found: dict[str, list[_Use]] = {}
    for use in uses:
        earlier = found.get(use.option.name, []) if use.option.repeatable else []
        found[use.option.name] = [*earlier, use]
    return found


def _checked(options: list[Option], stated: Mapping[str, list[_Use]]) -> Settings:
    given = {
        name: [use.value for use in uses] if uses[0].option.repeatable else uses[0].value
        for name, uses in stated.items()
    }
    return OptionTable(options).resolve(given)


def _options(registry: Registry, command: Command) -> list[Option]:
    """A flag goes to the command's own option first, then to the log's, then to the engine's."""
    own = _own_options(registry, command)
    engine = list(registry.options.values()) if command.loads_engine else []
    logging = _without_flags_of(own, terminal.OPTIONS)
    return [*own, *_without_flags_of([*own, *logging], engine), *logging]


def _own_options(registry: Registry, command: Command) -> list[Option]:
    own = list(command.options)
    if command.name == "serve":
        own += [option for each in registry.extensions.values() for option in each.options]
    for name, group in (("serve", SERVING), ("run", "running")):
        if command.name == "plan" and name in registry.commands:
            theirs = _without_flags_of(own, _own_options(registry, registry.commands[name]))
            own += [attrs.evolve(option, group=group) for option in theirs]
    return own


def _without_flags_of(winners: Sequence[Option], options: Sequence[Option]) -> list[Option]:
    taken = {flag for option in winners for flag in option.flags}
    return [
        attrs.evolve(option, flags=tuple(flag for flag in option.flags if flag not in taken))
        for option in options
        if option.flags[0] not in taken
    ]


def _use(option: Option, flag: str, attached: list[str], rest: deque[str]) -> _Use:
    is_switch = option.parse is switch
    followed = bool(rest) and rest[0] in ("on", "off", "true", "false")  # As in `--fit off`.
    if is_switch and not attached and not followed:
        return _Use(option, flag not in option.negations, (flag,))
    value = _value(flag, attached, rest)
    if not is_switch:
        return _Use(option, value, (flag, value))
    try:
        return _Use(option, switch(value) != (flag in option.negations), (f"{flag}={value}",))
    except ValueError as fault:
        raise ConfigError(f"{flag} got {value!r:.60}: {fault}.") from None


def _further_files(option: Option, flag: str, rest: deque[str]) -> Iterator[_Use]:
    """The shell turns `-f *.py` into one flag and many names, which must not become the prompt."""
    if option.repeatable and option.name in ("file", "image"):
        while rest and os.path.isfile(rest[0]) and not rest[0].endswith(".gguf"):  # noqa: PTH113
            yield _use(option, flag, [], rest)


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
