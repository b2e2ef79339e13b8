"""The sampling settings that a model's makers wrote into its file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..contracts.options import Option, Settings
from ..contracts.weights import ModelFile
from ..logs import get_logger

log = get_logger("loading")

_PREFIX = "general.sampling."
_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_ent",
    "mirostat_eta": "mirostat_lr",
    "sequence": "samplers",
}


def with_file_sampling(
    settings: Settings, file: ModelFile, options: Mapping[str, Option]
) -> Settings:
    """The file's values in place of Bee's defaults. What the user or a command chose stays."""
    found = {}
    for key, name in _OPTIONS.items():
        value = file.metadata.get(_PREFIX + key)
        chosen = name in settings.stated or settings[name] != options[name].default
        if value is None or chosen:
            continue
        try:
            found[name] = options[name].parse(_as_typed(value))
        except ValueError as fault:
            log.warning(f"{file.path.name} has {_PREFIX}{key} {value!r:.40}, ignored: {fault}.")
    if found:
        listed = " ".join(f"{options[name].flags[0]} {value}" for name, value in found.items())
        log.info(f"Sampling defaults from the model's file: {listed}")
    return settings.replace(**found)


def _as_typed(value: Any) -> Any:
    """A file holds float32, in which 0.6 is 0.60000002."""
    return float(f"{value:.6g}") if isinstance(value, float) else value
