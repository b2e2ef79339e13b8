"""Reading GBNF, llama.cpp's notation for grammars."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import attrs

from bee_core import RequestError

MOST_DEPTH, MOST_REPEATS = 32, 1_000_000
LAST_CHARACTER = 0x10FFFF


@attrs.frozen
class Text:
    text: str


@attrs.frozen
class Characters:
    ranges: tuple[tuple[int, int], ...]  # Inclusive.
    negated: bool = False


@attrs.frozen
class Token:
    id: int
    negated: bool


@attrs.frozen
class Name:
    name: str


@attrs.frozen(cache_hash=True)
class Sequence:
    parts: tuple[Node, ...]


@attrs.frozen(cache_hash=True)
class Choice:
    parts: tuple[Node, ...]


@attrs.frozen(cache_hash=True)
class Repeat:
    part: Node
    least: int
    most: int | None


Node = Text | Characters | Token | Name | Sequence | Choice | Repeat

_WORD = re.compile(
    r"""(?P<skip>\s+|\#[^\r\n]*) | (?P<rule>[\w-]+)\s*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\])*)" | \[(?P<characters>(?:\\.|[^\]\\])*)\] | (?P<token>!?<[^>]*>)
    | \{\s*(?P<counts>\d{1,9}\s*(?:,\s*\d{0,9}\s*)?)\} | (?P<sign>[()|*+?.]) | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{letter: letter for letter in '\\"[]-'}}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def fault(reason: str) -> RequestError:
    return RequestError(f"'grammar' is not GBNF: {reason}.")


def parse(text: str, tokenize: Callable[[str], list[int]]) -> dict[str, Node]:
    """Each rule by its name."""
    rules = _Parser(text, tokenize).rules()
    used = {each.name for rule in rules.values() for each in walk(rule) if isinstance(each, Name)}
    if missing := sorted((used | {"root"}) - rules.keys()):
        raise fault(f"it has no rule {missing[0]!r:.60}")
    return rules


def walk(node: Node) -> Iterator[Node]:
    yield node
    for part in parts(node):
        yield from walk(part)


def parts(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Sequence | Choice):
        return node.parts
    return (node.part,) if isinstance(node, Repeat) else ()


class _Parser:
    def __init__(self, text: str, tokenize: Callable[[str], list[int]]) -> None:
        self._text = text
        self._tokenize = tokenize
        self._words = [word for word in _WORD.finditer(text) if not word["skip"]][::-1]

    def rules(self) -> dict[str, Node]:
        rules = {}
        while self._words:
            if not (name := (word := self._words.pop())["rule"]):
                raise self._unexpected(word)
            rules[name] = self._choice(0)
        return rules

    def _choice(self, depth: int) -> Node:
        options: list[list[Node]] = [[]]
        while self._words and not self._words[-1]["rule"] and self._words[-1][0] != ")":
            word, sequence = self._words.pop(), options[-1]
            if word[0] == "|":
                options.append([])
            elif (word["counts"] or word[0] in _REPEATS) and sequence:
                if isinstance(sequence[-1], Repeat) and isinstance(sequence[-1].part, Repeat):
                    raise self._unexpected(word)
                sequence.append(Repeat(sequence.pop(), *_counts(word)))
            else:
                sequence.append(self._item(word, depth))
        choices = tuple(each[0] if len(each) == 1 else Sequence(tuple(each)) for each in options)
        return choices[0] if len(choices) == 1 else Choice(choices)

    def _item(self, word: re.Match[str], depth: int) -> Node:
        match word.lastgroup, word[0]:
            case "name", name:
                return Name(name)
            case "text", _:
                return Text("".join(map(_character, _CHARACTER.findall(word["text"]))))
            case "characters", _:
                return _characters(word["characters"])
            case "token", token:
                return Token(self._token_id(token.removeprefix("!")), token.startswith("!"))
            case _, ".":
                return Characters((), negated=True)
            case _, "(":
                if depth == MOST_DEPTH:
                    raise fault(f"it nests more than {MOST_DEPTH} parentheses")
                inner = self._choice(depth + 1)
                if not self._words or self._words.pop()[0] != ")":
                    raise fault(f"a parenthesis on line {self._line(word)} is never closed")
                return inner
        raise self._unexpected(word)

    def _token_id(self, written: str) -> int:
        if number := re.fullmatch(r"<\[(\d{1,9})\]>", written):
            return int(number[1])
        if len(tokens := self._tokenize(written)) != 1:
            raise fault(f"{written!r:.60} is not one token of this model")
        return tokens[0]

    def _unexpected(self, word: re.Match[str]) -> RequestError:
        return fault(f"{word[0]!r:.40} is out of place on line {self._line(word)}")

    def _line(self, word: re.Match[str]) -> int:
        return self._text.count("\n", 0, word.start()) + 1


def _counts(word: re.Match[str]) -> tuple[int, int | None]:
    if not word["counts"]:
        return _REPEATS[word[0]]
    least, *rest = (int(each) if each.strip() else None for each in word["counts"].split(","))
    most = rest[0] if rest else least
    if least is None or least > MOST_REPEATS or (most is not None and most < least):
        raise fault(f"{word[0]} must count upwards, from {MOST_REPEATS} at most")
    return least, most


def _character(written: str) -> str:
    if len(written) == 2 and written[1] in _ESCAPES:
        return _ESCAPES[written[1]]
    code = ord(written) if len(written) == 1 else int(written[2:] or "-1", 16)
    if not 0 <= code <= LAST_CHARACTER or 0xD800 <= code <= 0xDFFF:
        raise fault(f"{written!r} is not a character")
    return chr(code)


def _characters(written: str) -> Characters:
    left, ranges = _CHARACTER.findall(written.removeprefix("^"))[::-1], []
    while left:
        low = high = ord(_character(left.pop()))
        if len(left) > 1 and left[-1] == "-":
            left.pop()
            high = ord(_character(left.pop()))
        if low <= high:
            ranges.append((low, high))
    return Characters(tuple(ranges), written.startswith("^"))
