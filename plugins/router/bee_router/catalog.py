"""The models on offer: those of the stores, of `--models-dir` and of the presets."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

from bee_core import ConfigError, ModelError
from bee_core.contracts.options import Settings
from bee_core.contracts.stores import ModelStore, StoredModel, find_model, stored_models
from bee_core.files import expanded
from bee_core.loading.gguf_file import open_gguf
from bee_core.loading.model_folders import models_in

from .options import inherited, names_a_model
from .presets import EVERY_MODEL, Preset, read_presets

_OUTPUTS = {1: "embedding", 2: "embedding", 3: "embedding", 4: "rank"}  # By GGUF's pooling type.


@attrs.frozen
class Entry:
    name: str
    words: tuple[str, ...]  # For its own `bee serve`.
    preset: Preset = attrs.field(factory=Preset, eq=False)
    stored: StoredModel | None = None  # None where a preset names a repository.
    listed: bool = True

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.preset.aliases + (self.stored.aliases if self.stored else ())

    @property
    def modalities(self) -> dict[str, list[str]]:
        sees = "mmproj" in self.preset.flags or bool(self.stored and self.stored.projector)
        return {
            "input_modalities": ["text", "image"] if sees else ["text"],
            "output_modalities": [_output(self.stored) if self.stored else "text"],
        }


def scan(settings: Settings, stores: Sequence[ModelStore]) -> list[Entry]:
    before, after = inherited(settings, implied=True), inherited(settings, implied=False)
    if names_a_model(settings):
        name = settings["hf_repo"] or Path(settings["model"]).name
        return [Entry(name, (*before, *after), Preset(load_on_startup=True))]
    found: dict[str, StoredModel | None] = {}
    for each in (*_in_folder(settings["models_dir"]), *stored_models(stores)):
        found.setdefault(each.name, each)
    presets = read_presets(settings["models_preset"])
    general = presets.pop(EVERY_MODEL)
    for name, preset in presets.items():
        if path := preset.flags.get("model"):
            found[name] = StoredModel(name, expanded(path), _size(expanded(path)), "preset")
        elif "hf-repo" in preset.flags:
            found[name] = None
    entries, hidden = [], _hidden(presets.values(), stores)
    for name in dict.fromkeys([*found, *presets]):
        preset, stored = presets.get(name, general), found.get(name)
        # A section that names neither a file nor a known model is taken for a repository.
        files = _files(stored) if name in found else ["--hf-repo", name]
        words = (*before, *files, *preset.words(), *after, "--alias", name)
        listed = name in presets or name not in hidden
        entries.append(Entry(name, words, preset, stored, listed))
    return entries


def _hidden(presets: Iterable[Preset], stores: Sequence[ModelStore]) -> set[str]:
    """The library's names for the repositories of presets with `dedup-cache-models`."""
    repositories = {
        preset.flags[key]
        for preset in presets
        for key in ("hf-repo", "spec-draft-hf")
        if preset.hides_its_files and key in preset.flags
    }
    return {model.name for each in repositories if (model := find_model(stores, each))}


def _in_folder(path: str | None) -> list[StoredModel]:
    """A file is named by its stem, and a subfolder with one model by its own name."""
    if path is None:
        return []
    if not (root := expanded(path)).is_dir():
        raise ConfigError(f"{path} is not a folder. Give --models-dir one that holds GGUF files.")
    # Among loose files, nothing says whose a projector or a drafter is.
    loose = models_in(root, "models_dir")
    models = [attrs.evolve(each, projector=None, drafter=None) for each in loose]
    for folder in sorted(root.glob("*/")):
        inside = models_in(folder, "models_dir")
        models += [attrs.evolve(inside[0], name=folder.name)] if len(inside) == 1 else inside
    return models


def _files(stored: StoredModel | None) -> list[str]:
    if stored is None:
        return []
    files = {"--model": stored.path, "--mmproj": stored.projector, "-md": stored.drafter}
    return [word for flag, path in files.items() if path for word in (flag, str(path))]


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


@functools.cache
def _output(model: StoredModel) -> str:
    try:
        return _OUTPUTS.get(open_gguf(model.path).count("pooling_type", 0, 0), "text")
    except ModelError:  # Loading it will say what is wrong.
        return "text"
