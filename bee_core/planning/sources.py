"""The files of a run: fetched, opened and described, with no weight read."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import attrs

from ..contracts.errors import ConfigError
from ..contracts.media import MediaContext, MediaPlan
from ..contracts.model import Model, Vocabulary
from ..contracts.options import Settings
from ..contracts.stores import find_model
from ..contracts.weights import ModelFile
from ..loading import hub
from ..loading.gguf_file import open_gguf
from ..plugins import hints, negotiation
from ..plugins.registry import Registry
from ..text.chat_format import ChatFormat
from ..text.tokenizer import Tokenizer
from .file_sampling import with_file_sampling

CACHE_TYPE_OPTIONS = ("cache_type_k", "cache_type_v", "cache_type_k_swa", "cache_type_v_swa")


@attrs.frozen(eq=False)
class Sources:
    registry: Registry
    settings: Settings  # With local paths in place of repositories, and the file's sampling.
    model: Model
    vocabulary: Vocabulary
    template: ChatFormat
    draft_file: ModelFile | None
    media: MediaPlan | None

    @classmethod
    def open(cls, registry: Registry, settings: Settings) -> Sources:
        _check_names(registry, settings)
        settings = _fetched(registry, _from_stores(registry, settings))
        read = functools.partial(open_gguf, mmap=settings["mmap"], mlock=settings["mlock"])
        file = read(settings["model"])
        settings = with_file_sampling(settings, file, registry.options)
        model = _described(registry, file, settings)
        if model.embedder:  # The router passes every model the same flags.
            settings = settings.replace(spec_type=(), spec_draft_model=None, ctx_checkpoints=0)
        vocabulary = Tokenizer(model.file, registry)
        if len(vocabulary) > model.embedding.rows:
            raise file.damaged(
                f"has {len(vocabulary)} tokens for {model.embedding.rows} embeddings"
            )
        draft = Path(settings["spec_draft_model"]) if settings["spec_draft_model"] else None
        # A folder or a safetensors file is for some strategy to read in its own way.
        foreign = draft and draft.exists() and (draft.is_dir() or draft.suffix == ".safetensors")
        draft_file = read(draft) if draft and not foreign else None
        context = MediaContext(settings, model, vocabulary)
        media = next(filter(None, (kind.plan(context) for kind in registry.media.values())), None)
        template = ChatFormat(settings, file, vocabulary)
        return cls(registry, settings, model, vocabulary, template, draft_file, media)


def _described(registry: Registry, file: ModelFile, settings: Settings) -> Model:
    if flag := hints.companion_flag(file.architecture):
        raise ConfigError(
            f"{file.path} only goes with a model. Pass it with {flag}, and the model with -m."
        )
    describe = functools.partial(negotiation.describe, registry, settings=settings)
    embedders = (kind.describe(file, settings, describe) for kind in registry.embedders.values())
    return next(filter(None, embedders), None) or describe(file)


def _check_names(registry: Registry, settings: Settings) -> None:
    """Catch a mistyped name before a download, not after it."""
    for name in CACHE_TYPE_OPTIONS:
        if settings[name] not in (None, negotiation.AUTO):
            registry.find(registry.codecs, settings[name], "cache type")
    stated = settings.stated
    if "cache_bits" in stated and settings["cache_bits"] and stated.isdisjoint(CACHE_TYPE_OPTIONS):
        raise ConfigError("--cache-bits is the budget of a mixture. Add -ctk auto -ctv auto.")
    negotiation.named_strategies(registry, settings)
    negotiation.choose_controller(registry, settings)
    for guard in registry.guards.values():
        guard.check(settings)


def _from_stores(registry: Registry, settings: Settings) -> Settings:
    """A model that is no file may be a stored one's name, which brings its projector along."""
    name = settings["model"]
    if not name or os.path.lexists(name):
        return settings
    if (stored := find_model(registry.stores.values(), name)) is None:
        return settings
    implied = {"alias": name, "mmproj": stored.projector and str(stored.projector)}
    unset = {key: value for key, value in implied.items() if settings.get(key, "") is None}
    return settings.replace(model=str(stored.path), **unset)


def _fetched(registry: Registry, settings: Settings) -> Settings:
    for local, remote in (("model", "hf_repo"), ("spec_draft_model", "spec_draft_hf")):
        if settings[local] and settings[remote]:
            flags = " and ".join("--" + name.replace("_", "-") for name in (local, remote))
            raise ConfigError(f"{flags} each name a model. Give one of them.")
    if settings["hf_repo"]:
        settings = settings.replace(
            model=str(hub.fetch_model(settings["hf_repo"], settings["hf_file"], registry))
        )
    if not settings["model"]:
        raise ConfigError("No model was named. Give a GGUF file with -m, or a repository with -hf.")
    if drafter := _fetch_drafter(registry, settings):
        settings = settings.replace(spec_draft_model=str(drafter))
    return settings


def _fetch_drafter(registry: Registry, settings: Settings) -> Path | None:
    strategies = [kind.name for kind in negotiation.named_strategies(registry, settings)]
    if settings["spec_draft_hf"]:
        return hub.fetch_drafter(settings["spec_draft_hf"], registry, strategies)
    if settings["hf_repo"] and not settings["spec_draft_model"]:
        return hub.fetch_companion_drafter(settings["hf_repo"], strategies)
    return None
