"""A schema's limits on a string, as a Lark terminal: XML has no quotes for a JSON rule to hold."""

from __future__ import annotations

import re
from collections.abc import Iterator

import llguidance

from ..fields import Json

# Beside a pattern, llguidance unrolls a length to see that it can be met, and soon gives up.
LONGEST_WITH_PATTERN = 256
# Counting makes each token's mask anew, which would slow the writing of a whole file.
LONGEST_LENIENT = 4096

_ANY, _TAG = "(?s:.)", r"<\/parameter>"
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def parameter_text(schema: Json, strict: bool) -> str:
    """A plain schema's strings, each with its closing tag; empty if the schema sets no limit.

    It is for a lazy rule, which ends at its first match.
    """
    least, most = _count(schema.get("minLength")) or 0, _count(schema.get("maxLength"))
    parts = []
    if isinstance(pattern := schema.get("pattern"), str):
        whole = "|".join(map(_anchored, _branches(pattern)))
        parts += [f"/{llguidance.regex_to_lark(whole, 'dw')}/", f"~/{_ANY}*{_TAG}{_ANY}*/"]
    if most and (most > LONGEST_WITH_PATTERN if parts else most > LONGEST_LENIENT and not strict):
        most = None
    if least or most is not None:
        parts.append(f"/{_ANY}{{{least},{'' if most is None else most}}}/")
    if not parts:
        return ""
    too_soon = rf" & ~/{_ANY}{{0,{least - 1}}}\n?{_TAG}{_ANY}*/" if least else ""
    return rf"(({' & '.join(parts)}) /\n?{_TAG}/){too_soon}"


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
