"""`--models-preset`: an INI file with a section of flags for each model, and `[*]` for all."""

from __future__ import annotations

import configparser
from collections.abc import Mapping
from typing import Any

import attrs

from bee_core import ConfigError
from bee_core.contracts.options import Parser, real, switch
from bee_core.files import read_text

from .options import NOT_INHERITED

EVERY_MODEL = "*"
_SPELLINGS = {"m": "model", "hf": "hf-repo", "hfr": "hf-repo", "mm": "mmproj", "a": "alias"}
_SPELLINGS |= dict.fromkeys(("hfd", "hfrd", "hf-repo-draft"), "spec-draft-hf")


@attrs.frozen
class Preset:
    flags: Mapping[str, str] = attrs.field(factory=dict)  # Without their dashes.
    aliases: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    load_on_startup: bool = False
    stop_timeout: float = 10
    hides_its_files: bool = False  # The library does not list them under their own names too.

    def words(self) -> list[str]:
        return [f"--{key}={value}" for key, value in self.flags.items()]


def read_presets(path: str | None) -> dict[str, Preset]:
    """By section. Each includes what `[*]` says, which is always there."""
    parser = configparser.ConfigParser(
        delimiters=("=",),
        inline_comment_prefixes=(";", "#"),
        strict=False,
        default_section=EVERY_MODEL,
        interpolation=None,
    )
    parser.optionxform = _key  # type: ignore[method-assign, assignment]
    try:
        parser.read_string(f"[{EVERY_MODEL}]\n{read_text(path) if path else ''}")
    except configparser.ParsingError as fault:
        line = fault.errors[0][0] - 1
        raise ConfigError(f"Line {line} of {path} is neither [NAME] nor KEY = VALUE.") from None
    # A flag may be spelt in two ways, so those for all must come first and give way.
    sections = {name: {**parser.defaults(), **keys} for name, keys in parser.items()}
    return {name: _preset(keys, f"[{name}] of {path}") for name, keys in sections.items()}


def _key(written: str) -> str:
    key = written.removeprefix("LLAMA_ARG_").lstrip("-").lower().replace("_", "-")
    return _SPELLINGS.get(key, key)


def _preset(keys: dict[str, str], place: str) -> Preset:
    def take(key: str, parse: Parser, default: object) -> Any:
        try:
            return parse(keys.pop(key, default))
        except ValueError as fault:
            raise ConfigError(f"In {place}: {key} is wrong: {fault}.") from None

    keys.pop("version", None)
    preset = Preset(
        aliases=take("alias", _listed, ""),
        tags=take("tags", _listed, ""),
        load_on_startup=take("load-on-startup", switch, False),
        stop_timeout=take("stop-timeout", real(0), 10),
        hides_its_files=take("dedup-cache-models", switch, False),
    )
    if refused := [key for key in keys if key.replace("-", "_") in NOT_INHERITED]:
        raise ConfigError(f"In {place}: --{refused[0]} is for the whole server. Pass it as a flag.")
    return attrs.evolve(preset, flags=keys)


def _listed(value: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in value.split(",") if item.strip())
