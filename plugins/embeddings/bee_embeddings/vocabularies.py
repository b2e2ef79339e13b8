"""WordPiece and Unigram, which encoders use, on the `tokenizers` library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bee_core.contracts.vocabulary import TokenList

if TYPE_CHECKING:
    import tokenizers

WORD_START = "▁"
_NORMAL = 1  # GGUF's token type.
_LONGEST_WORD = 100  # BERT takes a longer one for unknown.


class _Scheme:
    adds_bos = True

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer.compile()

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @staticmethod
    def piece(text: bytes) -> bytes:
        return text.replace(WORD_START.encode(), b" ")


class WordPiece(_Scheme):
    """A GGUF marks the pieces that begin a word, where BERT marks the others with ##."""

    def __init__(self, table: TokenList) -> None:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers  # Late: it is large.

        pieces = {
            text[1:] if text.startswith(WORD_START) else f"##{text}": token
            for token, text in enumerate(_texts(table))
        }
        unknown = table.role("unknown", 100) or 0
        name = next((text for text, token in pieces.items() if token == unknown), "")
        lowercase = table.flag("normalizer.lowercase", True)
        model = models.WordPiece(pieces, unk_token=name, max_input_chars_per_word=_LONGEST_WORD)
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=table.flag("normalizer.strip_accents", lowercase)
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        super().__init__(tokenizer)


class Unigram(_Scheme):
    def __init__(self, table: TokenList) -> None:
        from tokenizers import Tokenizer, models, normalizers, piece_normalizers, pre_tokenizers

        metadata, texts = table.file.metadata, _texts(table)
        scores = metadata.get("tokenizer.ggml.scores")
        if not isinstance(scores, np.ndarray) or len(scores) != len(texts):
            raise table.file.damaged("does not have one tokenizer.ggml.scores for each token")
        kinds = metadata.get("tokenizer.ggml.token_type", np.full(len(texts), _NORMAL))
        # Plain text must never give "</s>", and no word holds a space.
        pieces = [
            (text if kind == _NORMAL else f" {text}", score)
            for text, kind, score in zip(texts, kinds.tolist(), scores.tolist(), strict=True)
        ]
        tokenizer = Tokenizer(models.Unigram(pieces, table.role("unknown", 3)))
        if (rules := metadata.get("tokenizer.ggml.precompiled_charsmap")) is not None:
            try:
                tokenizer.normalizer = normalizers.Precompiled(bytes(rules))
            except Exception:  # The library raises nothing narrower.
                raise table.file.damaged("has a corrupt precompiled_charsmap") from None
        tokenizer.pre_tokenizer = pre_tokenizers.Split(WORD_START, "merged_with_next")
        tokenizer.piece_normalizer = piece_normalizers.Metaspace(whitespace_match="any_unicode")
        super().__init__(tokenizer)


def _texts(table: TokenList) -> Sequence[str]:
    return list(table.file.metadata["tokenizer.ggml.tokens"])
