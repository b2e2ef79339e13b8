"""Byte-level BPE: text is cut into words, and each word's bytes are merged by a ranked list."""

from __future__ import annotations

import functools
import unicodedata

import regex

from ..contracts.errors import ModelError
from ..contracts.vocabulary import TokenList
from ..logs import get_logger
from .token_table import PREFIX, TokenTable

log = get_logger("text")

# Tokens spell each byte with a visible character: its own if it has one, else one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)).difference(_VISIBLE))
_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(0x100 + place) for place, byte in enumerate(_INVISIBLE)
}


class _Bytes(dict[int, str]):
    """What each letter spells, in Latin-1. One that spells no byte stands for itself."""

    def __missing__(self, letter: int) -> str:
        return chr(letter).encode().decode("latin-1")


_BYTES = _Bytes({ord(letter): chr(byte) for byte, letter in _LETTERS.items()})
_SPACE = _LETTERS[ord(" ")].encode()


class ByteLevel:
    def __init__(self, table: TokenList) -> None:
        assert isinstance(table, TokenTable)  # Core's own schemes read its packed strings.
        name = table.file.metadata.get(PREFIX + "pre")
        if name is None:
            log.warning(f"{table.file.path} names no pre-tokenizer, so replies may be worse.")
        family = table.pretokenizers.get(str(name) if name is not None else "default")
        if family is None:
            raise ModelError(
                f"{table.file.path} uses the pre-tokenizer {str(name)!r:.40}, which neither Bee "
                "nor an installed plugin knows. Use a model of a family in docs/models.md."
            )
        self.adds_bos = family.adds_bos
        self._whole_words = family.whole_words
        self._patterns = [regex.compile(f"({pattern})") for pattern in family.patterns]
        self._composes = table.flag("normalizer.nfc", False)
        self._texts = table.texts
        self._merger = table.merger
        # A byte that has no token is dropped, as it was when the model was trained.
        self._letters = {
            byte: letter if table.find(letter) is not None else None
            for byte, letter in _LETTERS.items()
        }

    def encode(self, text: str) -> list[int]:
        words = [unicodedata.normalize("NFC", text) if self._composes else text]
        for pattern in self._patterns:
            # Not concurrent: winning the GIL back after every match would be slow in a server.
            # One match at a time, so that other threads still get their turns.
            parts = (pattern.splititer(word, concurrent=False) for word in words)
            words = [word for part in parts for word in part if word]
        encode_word = functools.cache(self._encode_word)
        return [token for word in words for token in encode_word(word)]

    def _encode_word(self, word: str) -> list[int]:
        spelled = word.encode().decode("latin-1").translate(self._letters).encode()
        if self._whole_words and spelled and (token := self._texts.find(spelled)) >= 0:
            return [token]
        tokens = []
        for symbol in self._merger.merge(spelled):
            if (token := self._texts.find(symbol)) >= 0:
                tokens.append(token)
            else:  # A merge that the file lists without its token.
                tokens += [self._texts.find(letter.encode()) for letter in symbol.decode()]
        return tokens

    @staticmethod
    def piece(text: bytes) -> bytes:
        if (plain := text.replace(_SPACE, b" ")).isascii():  # Most are, and this is far quicker.
            return plain
        return text.decode(errors="replace").translate(_BYTES).encode("latin-1")
