"""GBNF as Lark rules that match the same texts as they do in llama.cpp."""

from __future__ import annotations

import functools

from bee_core import RequestError
from bee_core.contracts.model import Vocabulary

from . import gbnf_syntax
from .gbnf_syntax import Characters, Choice, Name, Node, Repeat, Sequence, Text, Token
from .lark import Lark, either, literal
from .lexemes import Lexemes

# llguidance's time and stack grow with a grammar's size.
MOST_RULES, LONGEST_GBNF = 256, 32768


def to_lark(text: str, lark: Lark, vocabulary: Vocabulary) -> str:
    """Add the grammar's rules to `lark`, and return an expression for its root."""
    if not isinstance(text, str) or len(text) > LONGEST_GBNF or text.count("::=") > MOST_RULES:
        raise RequestError(
            f"'grammar' takes GBNF text: at most {MOST_RULES} rules in {LONGEST_GBNF} characters."
        )
    tokenize = functools.partial(vocabulary.encode, add_special=False)
    parsed = gbnf_syntax.parse(text.removeprefix("\ufeff"), tokenize)  # A file, as it was read.
    rules = {name: _without_operators(name, rule) for name, rule in parsed.items()}
    lexemes = Lexemes(rules)
    names: dict[tuple[str, bool], str] = {}
    pending: list[tuple[str, bool]] = []

    def spell(node: Node, in_lexeme: bool) -> str:
        if not in_lexeme and node in lexemes:
            return lark.terminal(spell(node, True))
        match node:
            case Text(word) if in_lexeme:
                return literal(word)
            case Characters(ranges, negated):
                members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                everything = r"\x{0}-\x{10ffff}"
                return f"/[{'^' if negated == bool(ranges) else ''}{members or everything}]/"
            case Token(number, negated):
                return f"<[{'^' if negated else ''}{number}]>"
            case Name(name):
                if (key := (name, in_lexeme)) not in names:
                    names[key] = lark.new_name().upper() if in_lexeme else lark.new_name()
                    pending.append(key)
                return names[key]
            case Choice(parts):
                return either([spell(part, in_lexeme) for part in parts])
            case Repeat(part, least, most):
                counts = f"{{{least},{'' if most is None else most}}}"
                return f"({spell(part, in_lexeme)}){counts}" if most != 0 else '""'
        return " ".join(spell(part, in_lexeme) for part in lexemes.pieces(node)) or '""'

    root = spell(rules["root"], False)
    while pending:
        name, in_lexeme = key = pending.pop()
        lark.lines.append(f"{names[key]}: {spell(rules[name], in_lexeme)}")
    return f"({root})"


def _without_operators(name: str, rule: Node) -> Node:
    """`e ::= e "+" e | "-" e | e "!" | x` as repetitions, which match the same texts.

    As written it has a parse for every way to bracket a text, and so costs cubic time. Recursion
    at the end of a rule, which is how GBNF writes a list, would cost quadratic time.
    """
    own = Name(name)
    infix: list[Node] = []
    prefix: list[Node] = []
    suffix: list[Node] = []
    operands: list[Node] = []
    for items in _options(rule, own):
        left, right = (len(items) > 1 and items[end] == own for end in (0, -1))
        kind = infix if left and right else suffix if left else prefix if right else operands
        kind.append(Sequence(items[left : len(items) - right]))
    if not operands or not (infix or prefix or suffix):
        return rule

    def any_number(options: list[Node], *after: Node) -> list[Node]:
        return [Repeat(Sequence((Choice(tuple(options)), *after)), 0, None)] if options else []

    term = Sequence((*any_number(prefix), Choice(tuple(operands)), *any_number(suffix)))
    return Sequence((term, *any_number(infix, term)))


def _options(node: Node, own: Name) -> list[tuple[Node, ...]]:
    """Its alternatives, with a last part spelled out if it may recur: `a (b own)?` has two."""
    match node:
        case Choice(parts):
            return [option for part in parts for option in _options(part, own)]
        case Repeat(part, 0, 1):
            return [*_options(part, own), ()]
        case Sequence((*head, last)) if own in gbnf_syntax.walk(last):
            return [(*head, *tail) for tail in _options(last, own)]
        case Sequence(parts):
            return [parts]
    return [(node,)]
