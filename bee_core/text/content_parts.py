"""Templates of multimodal models take a message's content as a list of text and image parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_BEFORE, _AFTER = "bee-before", "bee-after"
_IMAGE = {"type": "image"}


class ContentParts(NamedTuple):
    """How a template treats parts."""

    image_text: str  # What it writes for an image.
    takes_strings: bool  # Some skip content that is a string, without complaint.

    @classmethod
    def probe(cls, render: Callable[[object], str]) -> ContentParts | None:
        """Try contents on `render`, which gives "" for a failure. None: it takes no parts."""
        before, after = _text(_BEFORE), _text(_AFTER)
        if _BEFORE + _AFTER not in render([before, after]):
            return None
        between = render([before, _IMAGE, after]).partition(_BEFORE)[2].partition(_AFTER)[0]
        return cls(between, _BEFORE in render(_BEFORE))

    def split(self, message: Mapping[str, Any], marker: str | None) -> Mapping[str, Any]:
        """Put an image part before each `marker`, which then tells it from a typed look-alike."""
        content = message.get("content")
        if not isinstance(content, str):
            return message
        first, *rest = content.split(marker) if marker else [content]
        if not rest and self.takes_strings:
            return message
        parts = [_text(first)] if first or not rest else []
        for words in rest:
            parts += [_IMAGE, _text(f"{marker}{words}")]
        return {**message, "content": parts}

    def joined(self, rendered: str, marker: str | None) -> str:
        """Leave the marker alone in each image's place."""
        return rendered.replace(self.image_text + marker, marker) if marker else rendered


def _text(words: str) -> dict[str, str]:
    return {"type": "text", "text": words}
