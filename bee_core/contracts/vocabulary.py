"""What a plugin adds to read a vocabulary: a tokenizer model, or a way to cut text into words.

Core finds the control tokens in a text and adds BOS and EOS. A `Scheme` sees the text between.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import attrs

from .weights import ModelFile


@attrs.frozen
class Pretokenizer:
    """How a byte-level vocabulary cuts text into words, which are merged one by one."""

    name: str  # The file's tokenizer.ggml.pre.
    patterns: tuple[str, ...]  # Applied in turn. Matches and the gaps between them are words.
    whole_words: bool = False  # A word that is in the vocabulary skips the merges.
    adds_bos: bool = False  # Unless the file says otherwise.


class TokenList(Protocol):
    """The tokens that a file lists. Keys are those under `tokenizer.ggml.`."""

    @property
    def file(self) -> ModelFile: ...

    @property
    def pretokenizers(self) -> Mapping[str, Pretokenizer]:
        """All that are installed."""

    def __len__(self) -> int: ...

    def find(self, text: str) -> int | None: ...

    def role(self, name: str, default: int | None = None) -> int | None:
        """The token that plays a role, such as "unknown"."""

    def flag(self, key: str, default: bool) -> bool: ...

    def merge(self, word: bytes) -> Iterator[bytes]:
        """Cut UTF-8 into characters, and join them by the file's ranked merges."""


class Scheme(Protocol):
    """Plain text to tokens and back. Safe to use from several threads."""

    @property
    def adds_bos(self) -> bool:
        """Where the file does not say."""

    def encode(self, text: str) -> list[int]: ...

    def piece(self, text: bytes) -> bytes:
        """The bytes that an ordinary token stands for, given its text in the file."""


@attrs.frozen
class TokenizerModel:
    name: str  # The file's tokenizer.ggml.model.
    open: Callable[[TokenList], Scheme]
    default_bos: int | None = attrs.field(default=None, kw_only=True)
    default_eos: int | None = attrs.field(default=None, kw_only=True)


@attrs.frozen(kw_only=True)
class Markers:
    """What a family does with some tokens, given by their text, and its files do not say."""

    stop: tuple[str, ...] = ()  # These end a reply too.
    never_stop: tuple[str, ...] = ()  # These do not, though they do in other families.
    strip_after: tuple[str, ...] = ()  # These swallow the white space that follows them.
