"""`bee models list`, `pull` and `rm`."""

from __future__ import annotations

import json
import re
import shutil

from bee_core import ConfigError
from bee_core.contracts.options import Settings
from bee_core.contracts.stores import StoredModel, stored_models
from bee_core.logs import get_logger
from bee_core.planning.download import download
from bee_core.plugins.registry import Registry

from . import downloads

log = get_logger("library")

_WHO_DELETES = {
    "huggingface": "Delete it with `hf cache rm`",
    "ollama": "Delete it with `ollama rm`",
    "lmstudio": "Delete it in LM Studio",
}


def show(settings: Settings) -> int:
    models = _models()
    if settings["json"]:
        rows = [
            {"name": each.name, "path": str(each.path), "bytes": each.nbytes, "source": each.source}
            for each in models
        ]
        print(json.dumps(rows, ensure_ascii=False))
    elif not models:
        print("No models yet. Fetch one with `bee models pull OWNER/REPO`.")
    else:
        names = [each.name if each.name.isprintable() else ascii(each.name) for each in models]
        width = max(map(len, names))
        for name, model in zip(names, models, strict=True):
            print(f"{name:<{width}}  {model.nbytes / 2**30:6.2f} GiB  {model.source}")
    return 0


def pull(settings: Settings) -> int:
    spec = settings["repo"].strip()
    bare = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", spec).partition(":")[0]
    with downloads.recording("/".join(bare.split("/")[:2])):  # An address may go on to a file.
        path = download(Registry.discover(), spec).resolve()
    print(next((each.name for each in _models() if each.path.resolve() == path), path))
    return 0


def remove(settings: Settings) -> int:
    models = _models()
    model = _only(settings["name"], models)
    if model.source != "bee":
        advice = _WHO_DELETES.get(model.source, f"Its file is {model.path}")
        raise ConfigError(f"{model.name} was not pulled by Bee, which only reads it. {advice}.")
    repository = model.name.partition(":")[0]
    folder = downloads.own_folder(repository)
    if model.path.parent == folder:
        model.path.unlink()
    else:
        downloads.delete(repository, model.parts)
    if not any(each.name.startswith(f"{repository}:") for each in models if each != model):
        # Nothing is left to need the projector or the checkpoint.
        downloads.delete(repository, downloads.recorded(repository))
        shutil.rmtree(folder)
    log.info(f"Deleted {model.name}.")
    return 0


def _models() -> list[StoredModel]:
    return stored_models(Registry.discover().stores.values())


def _only(name: str, models: list[StoredModel]) -> StoredModel:
    """Unlike running a model, deleting one takes no guess."""
    named = [each for each in models if each.name.lower() == name.lower()][:1]
    found = named or [each for each in models if name.lower() in map(str.lower, each.aliases)]
    if not found:
        raise ConfigError(f"There is no model named {name!r:.100}. See `bee models list`.")
    if len(found) > 1:
        raise ConfigError(f"{name} may be {' or '.join(each.name for each in found)}. Name one.")
    return found[0]
