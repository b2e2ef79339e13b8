"""From the parser's syntax tree to the page's elements."""

from __future__ import annotations

from markdown_it.tree import SyntaxTreeNode

from .code import highlight
from .maths import typeset
from .parser import parse
from .source import Node, Painter, Source, element


def render(source: Source) -> list[Node]:
    return [_block(node, source) for node in parse(source.text)]


def lines_of(node: SyntaxTreeNode) -> tuple[int, int]:
    assert node.map is not None
    return node.map


def _block(node: SyntaxTreeNode, source: Source) -> Node:
    painter = Painter(source, *lines_of(node))
    match node.type:
        case "paragraph" | "heading":
            return element(node.tag, _inline(node, painter))
        case "fence" | "code_block":
            return _code(node, source)
        case "math_block":
            return element("div", [_maths(node, painter)], kind="maths")
        case "definition":  # Of a link. One that nothing refers to would vanish.
            return element("p", painter.paint(f"[{node.meta['label']}]: {node.meta['url']}"))
        case "table":
            rows = [row for section in node.children for row in section.children]
            if not any(cell.children[0].content for cell in rows[0].children):
                del rows[0]  # A header with no titles.
            return element("table", (_row(row, source) for row in rows))
    start = {"start": str(node.attrs["start"])} if "start" in node.attrs else {}
    return element(node.tag, (_block(child, source) for child in node.children), **start)


def _row(row: SyntaxTreeNode, source: Source) -> Node:
    painter, cells = Painter(source, *lines_of(row)), []
    for cell in row.children:
        side = str(cell.attrs.get("style", "left")).removeprefix("text-align:")
        cells.append(element(cell.tag, _inline(cell, painter), kind=side))
    return element("tr", cells)


def _code(node: SyntaxTreeNode, source: Source) -> Node:
    language = next(iter(node.info.split()), "")
    first = lines_of(node)[0] + (node.type == "fence")
    lines = []
    for number, pieces in enumerate(highlight(node.content, language), first):
        painter = Painter(source, number, number + 1)
        line: list[Node] = []
        for kind, text in pieces:
            painted = painter.paint(text)
            line += [element("span", painted, kind=kind)] if kind else painted
        lines.append(element("span", line))
    return element("pre", lines, language=language)


def _inline(parent: SyntaxTreeNode, painter: Painter) -> list[Node]:
    nodes: list[Node] = []
    for node in parent.children:
        match node.type:
            case "inline":
                nodes += _inline(node, painter)
            case "text":
                nodes += painter.paint(node.content)
            case "softbreak" | "hardbreak":
                nodes.append(element("br"))
            case "code_inline":
                nodes.append(element("code", painter.paint(node.content)))
            case "math_inline" | "math_inline_double":
                nodes.append(_maths(node, painter))
            case "link":
                nodes.append(element("a", _inline(node, painter), href=str(node.attrs["href"])))
            case _:
                nodes.append(element(node.tag, _inline(node, painter)))
    return nodes


def _maths(node: SyntaxTreeNode, painter: Painter) -> Node:
    """A formula has one colour: that of its longest run."""
    formula = typeset(node.content, display=node.type != "math_inline")
    runs = painter.advance(node.content)
    _, strategy = max(runs, key=lambda run: len(run[0]), default=("", None))
    return element("mark", [formula], strategy=strategy) if strategy else formula
