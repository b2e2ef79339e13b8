"""LaTeX as MathML, which browsers typeset themselves."""

from __future__ import annotations

import html
import re
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from .source import Node, element

# LaTeX can also ask for links, styles and colours, which a model does not get.
_ATTRIBUTES = {
    *("accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop"),
    *("linethickness", "lspace", "mathvariant", "maxsize", "minsize", "movablelimits"),
    *("notation", "rspace", "scriptlevel", "stretchy", "width"),
}
# The converter lays out the columns of the starred environment only.
_ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:aligned|align)\}")


def typeset(latex: str, display: bool) -> Node:
    """What cannot be typeset is shown as it was written."""
    try:
        source = _ALIGNED.sub(r"\1{align*}", latex)
        return _node(convert_to_element(source, display="block" if display else "inline"))
    except Exception:  # The converter's errors share no other base.
        return element("code", [latex])


def _node(tree: Element) -> Node:
    text = [html.unescape(tree.text)] if tree.text else []
    attributes = {name: value for name, value in tree.attrib.items() if name in _ATTRIBUTES}
    return element(tree.tag, [*text, *map(_node, tree)], **attributes)
