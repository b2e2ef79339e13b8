"""Rendering a reply as it grows, at a cost that does not grow with it.

The text is cut in two. What lies before the cut is settled, and is not sent or rendered again.
A cut inside a long block puts the lines that opened the block in front of the rest, and the page
joins the two halves. A cut can hide context, such as a link's definition or the start of a long
string in code, so the page renders a finished reply once more, whole.
"""

from __future__ import annotations

import re

import attrs
from markdown_it.tree import SyntaxTreeNode

from ..fields import Json
from .parser import parse
from .source import Source
from .tree import lines_of, render

LONG_BLOCK = 1200  # Characters.
SHORT_LINE = 40  # An unfinished line shorter than this may yet turn out to be other markup.

_ITEM_MARKER = re.compile(r"[\s>]*(?:[-*+]|\d+[.)])?")
_MID_WORD = re.compile(r"(?<=[^\W\d_])(?=[^\W\d_])")  # No space is trimmed, and no markup begins.


@attrs.frozen
class _Cut:
    offset: int = 0
    depth: int = 0  # How many elements it runs through.
    reopening: str = ""


def render_growing(source: Source) -> Json:
    """The `settled` and the `open` elements, the `depth` at which they join, and the `rest`."""
    cut = _find_cut(source)
    rest = source.runs(cut.offset, len(source.text))
    if cut.reopening:
        rest.insert(0, (cut.reopening, None))
    return {
        "settled": render(Source(source.runs(0, cut.offset))),
        "open": render(Source(rest)),
        "depth": cut.depth,
        "rest": rest,
    }


def _find_cut(source: Source) -> _Cut:
    """Before the last block, or inside it if it is long."""
    whole_lines, _, unfinished = source.text.rpartition("\n")
    nodes = parse(whole_lines if len(unfinished) < SHORT_LINE else source.text)
    cut, depth = _Cut(), 0
    openers: dict[int, str] = {}  # By line, since a list item and its first block share one.
    while nodes:
        first, _ = lines_of(node := nodes[-1])
        start = source.line_start(first)
        if len(nodes) > 1:
            cut = _Cut(start, depth, "".join(openers.values()))
        if len(source.text) - start < LONG_BLOCK:
            break
        depth += 1
        if inside := _inside(node, source):
            offset, openers[first] = inside
            return _Cut(offset, depth, "".join(openers.values()))
        if node.type == "list_item" and (marker := _ITEM_MARKER.match(source.line(first))):
            openers[first] = f"{marker[0]}\n"
        nodes = node.children if node.tag in ("ul", "ol", "li", "blockquote") else []
    return cut


def _inside(node: SyntaxTreeNode, source: Source) -> tuple[int, str] | None:
    """Where to cut a block that holds no other, and the text that opens it again."""
    first, end = lines_of(node)
    opening = source.line(first)
    match node.type:
        case "fence" if end - first > 2:
            last = min(node.meta.get("inner_fences") or [end - 1])
            return source.line_start(last), opening
        case "code_block" if end - first > 1 and source.line(end - 2).strip():
            return source.line_start(end - 1), ""  # Not beside a blank line, which would be lost.
        case "table" if end - first > 3:
            rule = source.line(first + 1)
            margin = rule[: len(rule) - len(rule.lstrip("> "))]
            untitled = "|" + " |" * len(node[0][0].children)  # Such a header is not shown.
            return source.line_start(end - 1), f"{margin}{untitled}\n{rule}"
        case "paragraph":
            stop = source.line_start(end)
            middle = (source.line_start(first) + stop) // 2
            if found := _MID_WORD.search(source.text, middle, stop):
                return found.start(), opening.partition(node[0].content.partition("\n")[0])[0]
    return None
