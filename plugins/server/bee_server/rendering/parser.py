"""CommonMark with tables and maths, adjusted where it would lose what a model meant."""

from __future__ import annotations

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.dollarmath import dollarmath_plugin

# x**2, (a+b)*(c+d), __init__ and \\server\share, in which CommonMark would see markup.
_LITERAL = re.compile(r"(?<=[\w)\]])\*+(?=[\w(\[])|__[a-z_]+__|\\\\(?=\w)", re.ASCII)
_BRACKETED_MATHS = re.compile(r"\\\((.{1,2000}?)\\\)|\\\[(.{1,2000}?)\\\]", re.DOTALL)
_MATHS_CLOSERS = {"\\[": "\\]", "$$": "$$"}
_MARKDOWN_FENCE = re.compile(r"```(markdown|md)")


def parse(text: str) -> list[SyntaxTreeNode]:
    return SyntaxTreeNode(_PARSER.parse(text)).children


def _literal(state: StateInline, silent: bool) -> bool:
    if not (found := _LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _bracketed_maths(state: StateInline, silent: bool) -> bool:
    if not (found := _BRACKETED_MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math_inline" if found[1] else "math_inline_double", "math", 0)
        token.content = found[1] or found[2]
    state.pos = found.end()
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] : state.eMarks[number]].strip()


def _maths_lines(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Maths between delimiters on lines of their own, where "=" and "- x" are not markup."""
    if state.is_code_block(start) or not (closer := _MATHS_CLOSERS.get(_line(state, start))):
        return False
    last = start + 1
    while last < end and _line(state, last) and closer not in _line(state, last):
        last += 1
    if last < end and _line(state, last) != closer:  # At the end, it is still being written.
        return False
    if not silent:
        token = state.push("math_block", "math", 0)
        token.content = state.getLines(start + 1, last, state.blkIndent, False)
        state.line = min(last + 1, end)
        token.map = [start, state.line]
    return True


def _markdown_fence(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Models put fences inside a `markdown` fence without making the outer one longer."""
    if state.level or not (found := _MARKDOWN_FENCE.fullmatch(_line(state, start))):
        return False
    inner: list[int] = []  # The lines on which fences that are still open began.
    last = start + 1
    while last < end and (inner or _line(state, last) != "```"):
        if _line(state, last) == "```":
            inner.pop()
        elif re.fullmatch(r"```\w[^`]*", _line(state, last)):
            inner.append(last)
        last += 1
    token = state.push("fence", "code", 0)
    token.info, token.meta = found[1], {"inner_fences": inner}
    token.content = state.getLines(start + 1, last, state.sCount[start], True)
    state.line = min(last + 1, end)
    token.map = [start, state.line]
    return True


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


# HTML stays text, and an image becomes a link, so that nothing is run or fetched.
_PARSER = _Parser("js-default", {"inline_definitions": True, "maxNesting": 40}).disable("image")
_PARSER.use(
    dollarmath_plugin,
    allow_labels=False,
    allow_space=False,  # These two keep "$5 or $10" as money.
    allow_digits=False,
    allow_blank_lines=False,
    double_inline=True,
)
_PARSER.inline.ruler.before("escape", "literal", _literal)
_PARSER.inline.ruler.before("escape", "bracketed_maths", _bracketed_maths)
_PARSER.block.ruler.before("math_block", "maths_lines", _maths_lines, {"alt": ["paragraph"]})
_PARSER.block.ruler.before("fence", "markdown_fence", _markdown_fence)
