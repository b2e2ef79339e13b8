"""The folder beside the output from which an interrupted run goes on. Every file is whole."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bee_core import BeeError, ConfigError
from bee_core.files import replacing

from .conversations import Conversation


class Workspace:
    def __init__(self, output: Path, recipe: Mapping[str, Any]) -> None:
        """`recipe` holds the settings that must not change from one run to the next."""
        self.folder = output.with_name(f"{output.name}.training")
        earlier = self.load("recipe")
        if earlier is None:
            self.save("recipe", dict(recipe))
        elif changed := [name for name in recipe if earlier.get(name) != recipe[name]]:
            raise ConfigError(
                f"{self.folder} is from a run with another {changed[0]}. "
                "Repeat that run's settings, choose another output, or delete the folder."
            )

    def save(self, name: str, state: dict[str, Any]) -> None:
        with replacing(self.folder / f"{name}.pt") as partial, partial.open("wb") as file:
            torch.save(state, file)

    def load(self, name: str) -> dict[str, Any] | None:
        path = self.folder / f"{name}.pt"
        if not path.exists():
            return None
        with _reading(path):
            state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        return state

    def add_conversations(self, conversations: Sequence[Conversation], seconds: float) -> None:
        if conversations:
            shard = {
                "tokens": torch.from_numpy(np.concatenate([each.tokens for each in conversations])),
                "marks": torch.tensor([(len(c.tokens), c.answer, c.greedy) for c in conversations]),
                "seconds": seconds,
            }
            last = max((int(name.removeprefix("data-")) for name in self._shards()), default=0)
            self.save(f"data-{last + 1:06}", shard)

    def conversations(self) -> tuple[list[Conversation], float]:
        """All that were saved, and the seconds that they took."""
        found, seconds = [], 0.0
        for shard in filter(None, map(self.load, self._shards())):
            marks, seconds = shard["marks"].tolist(), seconds + shard["seconds"]
            texts = shard["tokens"].split([length for length, _, _ in marks])
            for text, (_, answer, greedy) in zip(texts, marks, strict=True):
                found.append(Conversation(text.numpy(), answer, bool(greedy)))
        return found, seconds

    def _shards(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob(f"data-{'[0-9]' * 6}.pt"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, KeyError, pickle.UnpicklingError):
        raise BeeError(f"{path} is damaged. Delete it and run the command again.") from None
