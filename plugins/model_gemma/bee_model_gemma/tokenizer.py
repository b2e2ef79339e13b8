"""Gemma 4's tokenizer: BPE over characters, by ranked merges, with bytes for what is left.

Gemma 3 needs none of this. Its files hold SentencePiece scores, which core reads.
"""

import re

from bee_core.contracts.vocabulary import TokenList

_SPACE = "▁"
_RUNS = re.compile(r"\n+|[^\n]+")


class CharacterBpe:
    adds_bos = True

    def __init__(self, tokens: TokenList) -> None:
        self._tokens = tokens
        self._bytes = [tokens.find(f"<0x{byte:02X}>") for byte in range(256)]
        self._unknown = tokens.role("unknown")
        tokens.merge(b"")  # A file without merges is refused now, not at the first prompt.

    def encode(self, text: str) -> list[int]:
        runs = _RUNS.findall(text.replace(" ", _SPACE))
        return [token for run in runs for token in self._encode_run(run)]

    def _encode_run(self, run: str) -> list[int]:
        if run[0] == "\n" and (whole := self._tokens.find(run)) is not None:
            return [whole]
        encoded = []
        for symbol in self._tokens.merge(run.encode()):
            if (token := self._tokens.find(symbol.decode())) is not None:
                encoded.append(token)
                continue
            spelled = [self._bytes[byte] for byte in symbol]
            fallback = [self._unknown] if None in spelled else spelled
            encoded += [each for each in fallback if each is not None]
        return encoded

    @staticmethod
    def piece(text: bytes) -> bytes:
        return text.replace(_SPACE.encode(), b" ")
