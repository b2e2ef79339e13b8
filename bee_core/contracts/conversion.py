"""Converters from safetensors to GGUF. They describe the file, and core writes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import numpy as np

from .arrays import Floats
from .errors import ModelError
from .weights import Weight

if TYPE_CHECKING:
    from gguf import GGUFWriter


@attrs.frozen(eq=False)
class Tensor:
    """One tensor of the GGUF: the rows of its sources, one source after the other."""

    name: str
    shape: tuple[int, ...]
    sources: tuple[Weight, ...]
    # Which of each source's rows to take, and in what order. By default all.
    rows: np.ndarray | None = attrs.field(default=None, kw_only=True)
    # Applied to a few whole rows at a time.
    change: Callable[[Floats], Floats] | None = attrs.field(default=None, kw_only=True)
    exact: bool = attrs.field(default=False, kw_only=True)  # Stays F32, as vectors do.


class Checkpoint(Protocol):
    """A Hugging Face model's folder."""

    @property
    def folder(self) -> Path: ...

    @property
    def config(self) -> Mapping[str, Any]:
        """Its config.json."""

    def json(self, name: str) -> dict[str, Any]:
        """Another of its files."""

    def damaged(self, fault: str) -> ModelError: ...

    def write_vocabulary(self, writer: GGUFWriter, size: int) -> None:
        """Add its BPE tokens (padded to `size`), their rules and the chat template."""


class Conversion(Protocol):
    @property
    def architecture(self) -> str:
        """The GGUF's general.architecture."""

    def tensors(self, weights: Mapping[str, Weight]) -> Sequence[Tensor]:
        """Every tensor of the GGUF, from those of the checkpoint."""

    def write_keys(self, writer: GGUFWriter) -> None:
        """The whole header, vocabulary included. Called after `tensors`."""


@attrs.frozen
class Converter:
    name: str  # The config's model_type, or that of its text_config.
    # Refuses what it cannot convert. It may read only the config: no more is downloaded yet.
    open: Callable[[Checkpoint], Conversion]
