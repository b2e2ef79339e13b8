"""The tokens that a GGUF lists: their text, their kind and their roles."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from ..contracts.vocabulary import Markers, Pretokenizer
from ..contracts.weights import ModelFile
from ..loading.gguf_header import StringArray
from ._merges import ListedMerger, StringTable

PREFIX = "tokenizer.ggml."

# Files name one end token at most and often the wrong one, so these count wherever they appear.
_END_MARKERS = (
    "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>",
    "<|eot|>", "<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>",
    "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>",
)  # fmt: skip
# These could be ordinary text, so they count only where the file marks them as control tokens.
_PLAIN_END_MARKERS = (
    "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]",
    "<fim_pad>", "<fim-pad>", "<fim-repo>", "<reponame>",
)  # fmt: skip
_END_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # Matched in text only on request, and hidden in replies.
    USER_DEFINED = 4  # Always matched whole, and shown: <think>, <tool_call>.
    UNUSED = 5
    BYTE = 6


class TokenTable:
    def __init__(
        self, file: ModelFile, markers: Markers, pretokenizers: Mapping[str, Pretokenizer]
    ) -> None:
        self.file, self.pretokenizers = file, pretokenizers
        self.texts = self.strings("tokens")
        self.kinds = self.numbers("token_type", Kind.NORMAL).copy()
        if not len(self.texts):
            raise file.damaged("has an empty vocabulary")
        ends = {self.role(role) for role in _END_ROLES} | set(map(self.find, _END_MARKERS))
        for token in map(self.find, _PLAIN_END_MARKERS):
            if token is not None and self.kinds[token] == Kind.CONTROL:
                ends.add(token)
        ends |= set(map(self.find, markers.stop))
        ends -= set(map(self.find, markers.never_stop))
        self.ends = frozenset(token for token in ends if token is not None)
        self.kinds[list(self.ends)] = Kind.CONTROL

    def __len__(self) -> int:
        return len(self.texts)

    def find(self, text: str) -> int | None:
        token = self.texts.find(text.encode())
        return token if token >= 0 else None

    @functools.cached_property
    def merger(self) -> ListedMerger:
        return ListedMerger(self.strings("merges"))

    def merge(self, word: bytes) -> Iterator[bytes]:
        return self.merger.merge(word)

    def of_kind(self, *kinds: Kind) -> dict[str, int]:
        tokens = np.flatnonzero(np.isin(self.kinds, kinds)).tolist()
        return {self.texts[i].decode(errors="replace"): i for i in tokens if self.texts[i]}

    def role(self, name: str, default: int | None = None) -> int | None:
        """The token that plays a role, such as "bos"."""
        token = self.file.metadata.get(f"{PREFIX}{name}_token_id")
        if token is None:
            return default if default is not None and default < len(self) else None
        if type(token) is int and token in (-1, 2**32 - 1):  # Two ways to write "none".
            return None
        if type(token) is not int or not 0 <= token < len(self):
            raise self.file.damaged(f"has a {name} token that is outside its vocabulary")
        return token

    def flag(self, key: str, default: bool) -> bool:
        value = self.file.metadata.get(PREFIX + key, default)
        if not isinstance(value, int):
            raise self.file.damaged(f"has no true or false under {PREFIX}{key}")
        return bool(value)

    def strings(self, key: str) -> StringTable:
        values = self.file.metadata.get(PREFIX + key)
        if isinstance(values, list | tuple):
            values = StringArray.of(values)
        if not isinstance(values, StringArray):
            raise self.file.damaged(f"lacks the list {PREFIX}{key}")
        return StringTable(values.packed, len(values))

    def numbers(self, key: str, default: float) -> np.ndarray:
        """A list with one number for each token."""
        values = self.file.metadata.get(PREFIX + key)
        if values is None:
            return np.full(len(self), default)
        if not isinstance(values, np.ndarray) or len(values) != len(self):
            raise self.file.damaged(f"does not have one {PREFIX}{key} for each token")
        return values
