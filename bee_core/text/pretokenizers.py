"""How each family of byte-level vocabularies cuts text into words, by its name in a GGUF."""

from ..contracts.vocabulary import Pretokenizer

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


def _cased(ending: str, digits: str) -> tuple[str]:
    """Words that also break where a capital follows a small letter."""
    return _any_of(
        f"{_LEAD}{_UPPER}*{_LOWER}+{ending}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{ending}",
        digits,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    )


def _named(names: str, patterns: tuple[str, ...], **rules: bool) -> dict[str, Pretokenizer]:
    return {name: Pretokenizer(name, patterns, **rules) for name in names.split()}


_DEFAULT = (r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")

# The first name for a set of rules is the one that a conversion writes.
PRETOKENIZERS = {
    **_named("gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum", (GPT2_WORDS,)),
    **_named(
        "smollm starcoder refact command-r codeshell exaone minerva-7b", (SINGLE_DIGITS, GPT2_WORDS)
    ),
    **_named(
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0", _LLAMA3, whole_words=True, adds_bos=True
    ),
    **_named("glm4 glm5", _LLAMA3, whole_words=True),
    **_named("smaug-bpe dbrx", _LLAMA3),
    **_named("qwen2 deepseek-r1-qwen megrez stablelm2 kormo", _QWEN2),
    **_named("qwen35", _QWEN35),
    **_named("tekken pixtral", _cased("", r"\p{N}"), whole_words=True, adds_bos=True),
    **_named("gpt-4o", _cased(f"{_CONTRACTION}?", r"\p{N}{1,3}")),
    **_named("default", _DEFAULT),
}
