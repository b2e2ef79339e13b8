"""Where Bee, Hugging Face, Ollama and LM Studio keep models. Nothing here writes."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import attrs

from bee_core.contracts.stores import StoredModel
from bee_core.files import cache_folder, expanded
from bee_core.loading.model_folders import models_in

from . import downloads

_QUANT = re.compile(r"(?<![a-z0-9])((?:ud-)?(?:[it]?q\d|b?f16|f32|..fp4)\w*)$", re.IGNORECASE)
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")  # What a repository's bare name means, as with -hf.
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_LAYER = "application/vnd.ollama.image."
# A manifest or a settings file that is not what its program writes today.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def own() -> list[StoredModel]:
    """What Bee converted, and what `bee models pull` downloaded."""
    models = []
    for folder in sorted(cache_folder().glob("models/*--*")):
        repository = folder.name.replace("--", "/", 1)
        pulled = downloads.recorded(repository)
        fetched = [each for each in _in_hub_cache(repository) if each.path.resolve() in pulled]
        converted = _named(repository, models_in(folder, "bee"))
        models += [attrs.evolve(each, source="bee") for each in fetched] + converted
    return models


def hugging_face() -> list[StoredModel]:
    folders = sorted(downloads.hub_cache().glob("models--*--*"))
    names = (folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)
    return [model for name in names for model in _in_hub_cache(name)]


def lm_studio() -> list[StoredModel]:
    home = expanded("~/.lmstudio")
    root = home / "models"
    with contextlib.suppress(*_UNREADABLE):
        root = expanded(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
    return [
        model
        for folder in sorted(root.glob("*/*/"))
        for model in _named(folder.relative_to(root).as_posix(), _below(folder, "lmstudio"))
    ]


def ollama() -> list[StoredModel]:
    chosen = os.environ.get("OLLAMA_MODELS")
    roots = [expanded(chosen)] if chosen else [expanded("~/.ollama/models"), _OLLAMA_SERVICE]
    models = []
    for root in roots:
        with contextlib.suppress(OSError):  # The service's home may be closed to other users.
            for manifest in sorted(root.glob("manifests/*/*/*/*")):
                with contextlib.suppress(*_UNREADABLE):
                    models.append(_from_manifest(root, manifest))
    return models


def _from_manifest(root: Path, manifest: Path) -> StoredModel:
    blobs = {
        layer["mediaType"].removeprefix(_OLLAMA_LAYER): root / "blobs" / f"sha256-{digest[1]}"
        for layer in json.loads(manifest.read_bytes())["layers"]
        if (digest := re.fullmatch(r"sha256:([0-9a-f]+)", layer["digest"]))
    }
    if "adapter" in blobs:
        raise ValueError("without its adapter, this would be another model")
    *place, tag = manifest.relative_to(root / "manifests").parts
    name = "/".join(place).removeprefix("registry.ollama.ai/").removeprefix("library/")
    return StoredModel(
        f"{name}:{tag}",
        blobs["model"],
        blobs["model"].stat().st_size,
        "ollama",
        aliases=(name,) if tag == "latest" else (),
        projector=blobs.get("projector"),
    )


def _in_hub_cache(repository: str) -> list[StoredModel]:
    """Each file as the newest revision that has it."""
    snapshots = downloads.hub_folder(repository).glob("snapshots/*/")
    by_file = {
        model.path.relative_to(snapshot): model
        for snapshot in sorted(snapshots, key=lambda folder: folder.stat().st_mtime)
        for model in _below(snapshot, "huggingface")
    }
    return _named(repository, by_file.values())


def _below(root: Path, source: str) -> list[StoredModel]:
    """Large quants have a subfolder each, and share the projector above them."""
    shared = min(root.glob("*mmproj*.gguf"), default=None)
    return [
        attrs.evolve(model, projector=model.projector or shared)
        for folder in (root, *sorted(root.glob("*/")))
        for model in models_in(folder, source)
    ]


def _named(repository: str, models: Iterable[StoredModel]) -> list[StoredModel]:
    """As OWNER/REPO:QUANT, or with the file's stem where the quant would not tell two apart."""
    quants = {
        each: found[1].upper() if (found := _QUANT.search(each.name)) else "" for each in models
    }
    counts = Counter(quants.values())
    order = [*_PREFERRED_QUANTS, *quants.values()]
    return [
        attrs.evolve(
            model,
            name=f"{repository}:{quant if quant and counts[quant] == 1 else model.name}",
            aliases=(repository, model.name),
        )
        for model, quant in sorted(quants.items(), key=lambda pair: order.index(pair[1]))
    ]
