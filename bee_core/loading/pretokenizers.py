"""How each family of byte-level vocabularies cuts text into words, by its name in a GGUF."""

from __future__ import annotations

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Applied in turn. Matches and the gaps between them are words.
    whole_words: bool = False  # A word that is in the vocabulary skips the merges.
    adds_bos: bool = False  # Unless the file says otherwise.


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SINGLE_DIGITS = r"\p{N}"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _any_of(*patterns: str) -> tuple[str]:
    return ("|".join(patterns),)


_LLAMA3 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS, _SPACES)
_QWEN2 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS, _SPACES)
_QWEN35 = _any_of(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES
)
_TEKKEN = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+",
    f"{_LEAD}{_UPPER}+{_LOWER}*",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    _SPACES,
)
_DEFAULT = (r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")

# The first name of a family is the one that a conversion writes.
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum": Pretokenizer((GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Pretokenizer(
        (SINGLE_DIGITS, GPT2_WORDS)
    ),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Pretokenizer(_LLAMA3, True, adds_bos=True),
    "smaug-bpe dbrx": Pretokenizer(_LLAMA3),
    "qwen2 deepseek-r1-qwen megrez stablelm2 kormo": Pretokenizer(_QWEN2),
    "qwen35": Pretokenizer(_QWEN35),
    "tekken pixtral": Pretokenizer(_TEKKEN, True, adds_bos=True),
    "default": Pretokenizer(_DEFAULT),
}
PRETOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
