"""Text to token ids and back, with the vocabulary in a model's file."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from ..contracts.errors import ModelError, RequestError
from ..contracts.vocabulary import Markers
from ..contracts.weights import ModelFile
from ..plugins.registry import Registry
from .markers import longest_of
from .token_table import PREFIX, Kind, TokenTable

_BYTE_TOKEN = re.compile(rb"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """The `Vocabulary` of a GGUF file. Safe to use from several threads."""

    def __init__(self, file: ModelFile, registry: Registry | None = None) -> None:
        registry = registry or Registry.discover()
        name = str(file.metadata.get(PREFIX + "model", "none"))
        if name not in registry.tokenizers:
            advice = registry.way_out(name, ()) or "Pass a language model that has one of those."
            raise ModelError(
                f"{file.path} has the vocabulary type {name!r:.40}, and Bee reads "
                f"{', '.join(registry.tokenizers)}. {advice}"
            )
        model, family = registry.tokenizers[name], registry.architectures.get(file.architecture)
        rules = family.markers if family else Markers()
        table = TokenTable(file, rules, registry.pretokenizers)
        self._texts, self._kinds = table.texts, table.kinds.tolist()
        self._scheme = model.open(table)
        # Guards and the detokenizer each ask for every token of a reply.
        self._ordinary_piece = functools.lru_cache(maxsize=4096)(self._scheme.piece)
        self._stripping = {table.find(text) for text in rules.strip_after}
        self.bos = table.role("bos", model.default_bos)
        self.eos = table.role("eos", model.default_eos)
        self.end_tokens = table.ends if self.eos is None else table.ends | {self.eos}
        self._first = self.bos if table.flag("add_bos_token", self._scheme.adds_bos) else None
        self._last = self.eos if table.flag("add_eos_token", False) else None
        user_defined = table.of_kind(Kind.USER_DEFINED)
        self.control_tokens = table.of_kind(Kind.CONTROL, Kind.UNKNOWN)
        self._markers = user_defined | self.control_tokens
        self._any_marker = longest_of(self._markers)
        self._user_marker = longest_of(user_defined)

    def __len__(self) -> int:
        return len(self._kinds)

    def encode(
        self,
        text: str,
        *,
        add_special: bool = True,
        parse_special: bool = True,
        unescape: Callable[[str], str] = str,
    ) -> list[int]:
        """`add_special` adds BOS or EOS where the model wants them, and never doubles one.

        Without `parse_special`, the text of a control token is encoded as plain text. So is
        whatever `unescape` puts back into the text between special tokens.
        """
        # JSON and command lines can carry lone surrogates, which have no UTF-8 form.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        markers = self._any_marker if parse_special else self._user_marker
        tokens: list[int] = []
        for place, part in enumerate(markers.split(text)):
            if place % 2:
                tokens.append(self._markers[part])
                continue
            if tokens and tokens[-1] in self._stripping:
                part = part.lstrip()
            if part:
                tokens += self._scheme.encode(unescape(part))
        if add_special and self._first is not None and tokens[:1] != [self._first]:
            tokens.insert(0, self._first)
        if add_special and self._last is not None and tokens[-1:] != [self._last]:
            tokens.append(self._last)
        return tokens

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """A token's bytes. Control tokens are empty unless `special`."""
        try:
            text = self._texts[token]
        except (IndexError, OverflowError, TypeError):
            raise RequestError(
                f"{token!r:.40} is not a token of this model. Use ids from 0 to {len(self) - 1}."
            ) from None
        match self._kinds[token]:
            case Kind.NORMAL:
                return self._ordinary_piece(text)
            case Kind.USER_DEFINED:
                return text
            case Kind.CONTROL | Kind.UNKNOWN if special:
                return text
            case Kind.BYTE if byte := _BYTE_TOKEN.fullmatch(text):
                return bytes([int(byte[1], 16)])
        return b""

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """The pieces joined, as a stream would give them. Broken characters become U+FFFD."""
        pieces = [self.piece(token, special=special) for token in tokens]
        return b"".join(pieces).decode(errors="replace")
