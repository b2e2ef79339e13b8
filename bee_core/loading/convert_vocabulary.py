"""Translate a checkpoint's tokenizer files into GGUF's vocabulary keys."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
from gguf import TokenType

from ..contracts.errors import ModelError
from ..contracts.vocabulary import Pretokenizer
from ..text.pretokenizers import GPT2_WORDS, SINGLE_DIGITS
from .model_files import damaged, read_json

_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].*[|｜]>")  # Some models forget to mark these special.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


class _Token(NamedTuple):
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0


def write_vocabulary(
    writer: gguf.GGUFWriter, folder: Path, size: int, known: Iterable[Pretokenizer]
) -> None:
    """Add the tokens (padded to the embedding's `size`), their rules and the chat template."""
    try:
        _write_vocabulary(writer, folder, size, known)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(folder, f"has malformed tokenizer files ({error!r:.80})") from None


def _write_vocabulary(
    writer: gguf.GGUFWriter, folder: Path, size: int, known: Iterable[Pretokenizer]
) -> None:
    sentencepiece = folder / "tokenizer.model"
    described = (folder / "tokenizer.json").exists() or not sentencepiece.exists()
    tokenizer = read_json(folder / "tokenizer.json") if described else {}
    settings = _optional_json(folder / "tokenizer_config.json")
    if described and tokenizer["model"].get("type", "BPE") != "BPE":
        raise ModelError(f"{folder} has a vocabulary that is not BPE, which Bee does not read.")

    byte_level = described and not tokenizer["model"].get("byte_fallback")
    special = gguf.SpecialVocab(folder, load_merges=byte_level, n_vocab=size)
    if byte_level:
        tokens = {index: _Token(text) for text, index in tokenizer["model"]["vocab"].items()}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pretokenizer_name(folder, tokenizer, known))
        if any(step["type"] == "NFC" for step in _steps(tokenizer, "normalizer")):
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        special.add_special_token.setdefault("bos", False)
    else:
        tokens, prefix = (
            _sentencepiece_tokens(sentencepiece)
            if sentencepiece.exists()
            else _tokens_scored_by_merges(tokenizer)
        )
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(prefix and settings.get("add_prefix_space") is not False)

    _apply_added_tokens(tokens, tokenizer, settings)
    if max(tokens) >= size:
        raise damaged(folder, f"has a token {max(tokens)}, but only {size} embeddings")
    padded = [tokens.get(i) or _Token(f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    writer.add_token_list([token.text.encode() for token in padded])
    writer.add_token_types([token.type for token in padded])
    if not byte_level:
        writer.add_token_scores([float(token.score) for token in padded])
    _keep_second_end_token(special, folder, size)
    special.add_to_gguf(writer, quiet=True)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _steps(tokenizer: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """The steps of a stage of tokenizer.json, which holds none, one or a sequence."""
    step = tokenizer.get(stage)
    return list(step.get(stage.replace("_", "") + "s", [step])) if step else []


def _pretokenizer_name(
    folder: Path, tokenizer: dict[str, Any], known: Iterable[Pretokenizer]
) -> str:
    """Recognise the family by its rules, so that any fine-tune converts whatever its name."""
    patterns = []
    for step in _steps(tokenizer, "pre_tokenizer"):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(SINGLE_DIGITS)
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case _:
                patterns.append(step["type"])
    rules = (tuple(patterns), bool(tokenizer["model"].get("ignore_merges")))
    plain = all(step["type"] == "NFC" for step in _steps(tokenizer, "normalizer"))
    for family in known:
        if plain and (family.patterns, family.whole_words) == rules:
            return family.name
    raise ModelError(
        f"{folder / 'tokenizer.json'} splits text by rules that Bee does not know, so its tokens "
        "would be wrong. Use a model of a family in docs/models.md."
    )


def _sentencepiece_tokens(path: Path) -> tuple[dict[int, _Token], bool]:
    """The tokens, and whether text gets a leading space."""
    import sentencepiece  # Late: most checkpoints have no use for it.

    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    tokens = {}
    for index in range(model.vocab_size()):
        kind = next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL)
        tokens[index] = _Token(model.id_to_piece(index), kind, model.get_score(index))
    return tokens, model.normalize("a").startswith("▁")


def _tokens_scored_by_merges(tokenizer: dict[str, Any]) -> tuple[dict[int, _Token], bool]:
    """SentencePiece tokens from tokenizer.json, where an earlier merge is a higher score."""
    model = tokenizer["model"]
    scores: dict[str, float] = {}
    for rank, merge in enumerate(model["merges"]):
        scores.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), -rank)
    tokens = {}
    for text, index in model["vocab"].items():
        kind = TokenType.BYTE if _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
        kind = TokenType.UNKNOWN if text == model.get("unk_token") else kind
        tokens[index] = _Token(text, kind, scores.get(text, _NEVER_MERGED))
    prefix = any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    )
    return tokens, prefix


def _apply_added_tokens(
    tokens: dict[int, _Token], tokenizer: dict[str, Any], settings: dict[str, Any]
) -> None:
    added = {int(index): entry for index, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", ())}
    for index, entry in added.items():
        if index not in tokens or tokens[index].type != TokenType.UNKNOWN:
            text = entry["content"]
            control = entry.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(text)
            tokens[index] = _Token(text, TokenType.CONTROL if control else TokenType.USER_DEFINED)


def _keep_second_end_token(special: gguf.SpecialVocab, folder: Path, size: int) -> None:
    """Chat models often end a turn with a token that only generation_config.json names."""
    ends = _optional_json(folder / "generation_config.json").get("eos_token_id")
    for token in ends if isinstance(ends, list) else [ends]:
        if isinstance(token, int) and 0 <= token < size:
            ids = special.special_token_ids
            if ids.setdefault("eos", token) != token:
                ids["eot"] = token
