"""A schema's limits on a string, as a Lark terminal: for text that has no JSON quotes around it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import llguidance

from bee_core.contracts.replies import Json

from .lark import pattern

# Beside a pattern, llguidance unrolls a length to see that it can be met, and soon gives up.
LONGEST_WITH_PATTERN = 256
# Counting makes each token's mask anew, which would slow the writing of a whole file.
LONGEST_LENIENT = 4096
ANY_TEXT = "/(?s:.*)/"

_ANY = "(?s:.)"
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def text(schema: Json, tag: str, pad: str, strict: bool, unenforced: Callable[[str], None]) -> str:
    """A plain schema's strings, each followed by `pad` and `tag`, which are regexes.

    It is for a lazy rule, which ends at its first match.
    """
    least, most = _count(schema.get("minLength")) or 0, _count(schema.get("maxLength"))
    parts, end = [], pattern(pad + tag)
    if isinstance(given := schema.get("pattern"), str):
        whole = "|".join(map(_anchored, _branches(given)))
        parts += [
            f"/{llguidance.regex_to_lark(whole, 'dw')}/",
            "~" + pattern(f"{_ANY}*{tag}{_ANY}*"),
        ]
    if "format" in schema:
        unenforced("format")
    if most and (most > LONGEST_WITH_PATTERN if parts else most > LONGEST_LENIENT and not strict):
        unenforced(f"a maxLength of {most}")
        most = None
    if least or most is not None:
        parts.append(f"/{_ANY}{{{least},{'' if most is None else most}}}/")
    too_soon = " & ~" + pattern(f"{_ANY}{{0,{least - 1}}}{pad}{tag}{_ANY}*") if least else ""
    terminal = f"(({' & '.join(parts) or ANY_TEXT}) {end}){too_soon}"
    if parts and llguidance.LLMatcher.validate_grammar(f"start: TEXT\nTEXT: {terminal}"):
        unenforced("a string's pattern and lengths together")
        return f"{ANY_TEXT} {end}"
    return terminal


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) else None


def _branches(pattern: str) -> Iterator[list[str]]:
    """The alternatives at a pattern's top level, each as characters, escapes and classes."""
    branch: list[str] = []
    depth = 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            yield branch
            branch = []
        else:
            branch.append(part)
    yield branch


def _anchored(branch: list[str]) -> str:
    """A schema's pattern may match anywhere in the string. A terminal must match all of it."""
    branch = branch[1:] if branch[:1] == ["^"] else [f"{_ANY}*", *branch]
    return "".join(branch[:-1] if branch[-1:] == ["$"] else [*branch, f"{_ANY}*"])
