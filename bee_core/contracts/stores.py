"""Models that are on this machine already, and go by a name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import attrs


@attrs.frozen
class StoredModel:
    name: str  # Such as OWNER/REPO:Q4_K_M, or qwen3:8b.
    path: Path  # A GGUF file, or the first part of a split one.
    nbytes: int  # Of all its parts.
    source: str  # The name of its store.
    # Shorter names, such as the repository without its quant.
    aliases: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    parts: tuple[Path, ...] = attrs.field(default=(), kw_only=True)
    projector: Path | None = attrs.field(default=None, kw_only=True)
    drafter: Path | None = attrs.field(default=None, kw_only=True)


@attrs.frozen
class ModelStore:
    name: str
    models: Callable[[], Sequence[StoredModel]]  # Reads names and sizes, and changes nothing.


def stored_models(stores: Iterable[ModelStore]) -> list[StoredModel]:
    """Each file once, as the first store that has it names it."""
    by_path: dict[Path, StoredModel] = {}
    for store in stores:
        for model in store.models():
            by_path.setdefault(model.path.absolute(), model)
    return list(by_path.values())


def find_model(stores: Iterable[ModelStore], name: str) -> StoredModel | None:
    """The first model with that name in any case, or else the first with that alias."""
    models, wanted = [model for store in stores for model in store.models()], name.lower()
    named = [model for model in models if model.name.lower() == wanted]
    aliased = [model for model in models if wanted in map(str.lower, model.aliases)]
    return next(iter(named + aliased), None)
