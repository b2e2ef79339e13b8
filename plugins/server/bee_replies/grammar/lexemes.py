"""Which parts of a GBNF grammar may be lexemes.

GBNF matches a character at a time. llguidance is fast only where a lexeme covers many characters,
but its lexer takes the longest match and never goes back. So a part is a lexeme only if no
character that may follow it, or follow a rival, could also lengthen it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .gbnf_syntax import Characters, Choice, Name, Node, Repeat, Sequence, Text, Token, parts, walk

_BEYOND_ASCII = 128  # A set of characters has a bit for each of ASCII, and this one for the rest.


class _Facts(NamedTuple):
    regular: bool = False
    empty: bool = False  # It matches the empty text.
    first: int = 0
    later: int = 0  # Characters at any other place.
    longer: int = 0  # Characters that can lengthen a match.


class Lexemes:
    """`node in lexemes` if it may be one."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules = rules
        self._rule_facts = dict.fromkeys(rules, _Facts())
        self._known: dict[Node, _Facts] = {}
        self._follow: dict[Node, int] = {}
        self._split: set[Node] = set()
        self._settle_facts()
        self._settle_follow()
        while greedy := self._greedy():
            self._split |= greedy

    def __contains__(self, node: Node) -> bool:
        return self._facts(node).regular and node not in self._split

    def pieces(self, node: Node) -> tuple[Node, ...]:
        if isinstance(node, Text):
            return tuple(map(Text, node.text)) if len(node.text) > 1 else ()
        return (self._rules[node.name],) if isinstance(node, Name) else parts(node)

    def _settle_facts(self) -> None:
        users: dict[str, set[str]] = {name: set() for name in self._rules}
        for name, rule in self._rules.items():
            for node in walk(rule):
                if isinstance(node, Name):
                    users[node.name].add(name)
        pending = dict.fromkeys(self._rules)
        while pending:
            name, _ = pending.popitem()
            self._known.clear()
            if (facts := self._facts(self._rules[name])) != self._rule_facts[name]:
                self._rule_facts[name] = facts
                pending |= dict.fromkeys(users[name])
        self._known.clear()

    def _facts(self, node: Node) -> _Facts:
        if node not in self._known:
            self._known[node] = self._work_out(node)
        return self._known[node]

    def _work_out(self, node: Node) -> _Facts:
        match node:
            case Text(text):
                bits = [1 << min(ord(letter), _BEYOND_ASCII) for letter in text]
                return _Facts(True, not text, _union(bits[:1]), _union(bits[1:]))
            case Characters():
                return _Facts(True, False, _character_bits(node))
            case Token():
                return _Facts()
            case Name(name):
                return self._rule_facts[name]
            case Sequence(items):
                return functools.reduce(_then, map(self._facts, items), _Facts(True, True))
            case Choice(items):
                return functools.reduce(_or, map(self._facts, items))
            case Repeat(part, least, most):
                once = self._facts(part)
                if most != 1:
                    once = _then(once, once._replace(empty=once.empty or least != most))
                return once._replace(empty=once.empty or not least)

    def _settle_follow(self) -> None:
        """The characters that may come after each part. Equal parts share their entry."""
        pending: list[tuple[Node, int]] = [(self._rules["root"], 0)]
        while pending:
            node, after = pending.pop()
            if node in self._follow and not after & ~self._follow[node]:
                continue
            self._follow[node] = after = after | self._follow.get(node, 0)
            if isinstance(node, Repeat) and node.most != 1:
                after |= self._facts(node).first
            for piece in reversed(self.pieces(node)):
                pending.append((piece, after))
                if isinstance(node, Sequence | Text):
                    facts = self._facts(piece)
                    after = facts.first | (after if facts.empty else 0)

    def _greedy(self) -> set[Node]:
        """The lexemes that would take a character which may belong to the next."""
        lexemes = {node: self._facts(node) for node in self._current()}
        # By first character: what may follow one lexeme at least, and what may follow two.
        once, twice = [0] * (_BEYOND_ASCII + 1), [0] * (_BEYOND_ASCII + 1)
        for node, facts in lexemes.items():
            for bit in _bits(facts.first):
                twice[bit] |= once[bit] & self._follow[node]
                once[bit] |= self._follow[node]

        def is_greedy(node: Node, facts: _Facts) -> bool:
            own = self._follow[node]
            rivals = _union(twice[bit] | (once[bit] & ~own) for bit in _bits(facts.first))
            return bool(facts.longer & own or facts.later & rivals)

        return {node for node, facts in lexemes.items() if is_greedy(node, facts)}

    def _current(self) -> Iterator[Node]:
        seen, pending = set(), [self._rules["root"]]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if node in self:
                    yield node
                else:
                    pending += self.pieces(node)


def _then(a: _Facts, b: _Facts) -> _Facts:
    later = a.later | b.later | (b.first if a.first else 0)
    unclear = (a.longer | (a.first if a.empty else 0)) & b.first  # Where `a` ends.
    longer = b.longer | (a.longer | b.first if b.empty and a.first else 0)
    first = a.first | (b.first if a.empty else 0)
    both = a.regular and b.regular, a.empty and b.empty
    return _Facts(*both, first, later, later if unclear else longer)


def _or(a: _Facts, b: _Facts) -> _Facts:
    later = a.later | b.later
    longer = later if a.first & b.first else a.longer | b.longer
    return _Facts(a.regular and b.regular, a.empty or b.empty, a.first | b.first, later, longer)


def _character_bits(node: Characters) -> int:
    ends = ((min(low, _BEYOND_ASCII), min(high, _BEYOND_ASCII)) for low, high in node.ranges)
    bits = _union((2 << high) - (1 << low) for low, high in ends)
    beyond = 1 << _BEYOND_ASCII
    return (~bits & (beyond - 1)) | beyond if node.negated else bits


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _bits(characters: int) -> list[int]:
    return [bit for bit in range(characters.bit_length()) if characters >> bit & 1]
