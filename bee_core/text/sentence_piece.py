"""SentencePiece BPE: characters merge into the best-scored tokens; the rest fall back to bytes."""

from __future__ import annotations

import numpy as np

from ..contracts.vocabulary import TokenList
from ._merges import ScoredMerger
from .token_table import Kind, TokenTable

_SPACE = "▁".encode()


class SentencePiece:
    adds_bos = True

    def __init__(self, table: TokenList) -> None:
        assert isinstance(table, TokenTable)  # Core's own schemes read its packed strings.
        # Equal scores share a rank, so that the leftmost pair wins.
        scores = table.numbers("scores", 0).astype(np.float64)
        ranks = np.unique(-scores, return_inverse=True)[1].astype(np.int32)
        ranks[table.kinds != Kind.NORMAL] = -1  # Plain text must never merge into "</s>".
        self._merger = ScoredMerger(table.texts, ranks)
        self._texts = table.texts
        self._prefix = b" " if table.flag("add_space_prefix", True) else b""
        self._unknown = table.role("unknown", 0)
        self._bytes = [table.find(f"<0x{byte:02X}>") for byte in range(256)]

    def encode(self, text: str) -> list[int]:
        tokens = []
        for symbol in self._merger.merge((self._prefix + text.encode()).replace(b" ", _SPACE)):
            if (token := self._texts.find(symbol)) >= 0:
                tokens.append(token)
                continue
            spelled = [self._bytes[byte] for byte in symbol]
            fallback = [self._unknown] if None in spelled else spelled
            tokens += [each for each in fallback if each is not None]
        return tokens

    @staticmethod
    def piece(text: bytes) -> bytes:
        return text.replace(_SPACE, b" ")
