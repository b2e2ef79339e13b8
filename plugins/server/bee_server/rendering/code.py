"""Code, highlighted by Pygments."""

from __future__ import annotations

import functools
import itertools

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

# Some lexers take quadratic time over minified code or data, and hold the interpreter meanwhile.
LONGEST_LINE = 500

_KINDS = {
    Token.Comment: "comment",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Tag: "keyword",
    Token.String: "string",
    Token.Generic.Inserted: "string",
    Token.Number: "number",
    Token.Generic.Deleted: "number",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
    Token.Name.Builtin: "name",
    Token.Name.Decorator: "name",
    Token.Generic.Heading: "name",
}


def highlight(code: str, language: str) -> list[list[tuple[str, str]]]:
    """Each line as pieces of (kind, text), with its line feed. Plain text's kind is empty."""
    lines: list[list[tuple[str, str]]] = [[]]
    for kind, pieces in itertools.groupby(_pieces(code, language), key=lambda piece: piece[0]):
        *whole, rest = "".join(text for _, text in pieces).split("\n")
        for text in whole:
            lines[-1].append((kind, f"{text}\n"))
            lines.append([])
        if rest:
            lines[-1].append((kind, rest))
    return [line for line in lines if line]


def _pieces(code: str, language: str) -> list[tuple[str, str]]:
    lexer = _lexer(language)
    if lexer is None or max(map(len, code.split("\n"))) > LONGEST_LINE:
        return [("", code)]
    pieces = [(_kind(token), text) for _, token, text in lexer.get_tokens_unprocessed(code)]
    # A few lexers drop or rewrite what they do not understand.
    return pieces if "".join(text for _, text in pieces) == code else [("", code)]


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None


@functools.cache
def _kind(token: tuple[str, ...]) -> str:
    return next((kind for family, kind in _KINDS.items() if token[: len(family)] == family), "")
