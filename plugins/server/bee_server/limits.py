"""How much a request's body may hold. All of it counts, whichever route or field it is for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bee_core import RequestError

from .fields import Fields
from .web.body import parse_body

CHARACTERS_PER_TOKEN, LEAST_CHARACTERS = 32, 1 << 20
MOST_VALUES, MOST_NESTS = 1 << 20, 1 << 17
EMBEDDED_TOKENS = 1 << 18  # In place of the context, for a model that takes many texts at once.

_LONGEST_ESCAPE = 12  # Bytes of JSON for one character, as a pair of surrogates.
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "file", "input_file")
_SCAN_BYTES = 1 << 18  # Between two chances for other threads to run.


def read_body(body: bytearray, context: int) -> Fields:
    """Refuse what is far beyond the context, without the seconds that counting tokens takes."""
    most = max(LEAST_CHARACTERS, CHARACTERS_PER_TOKEN * context)
    if len(body) > most * _LONGEST_ESCAPE and b"base64" not in body:
        raise _too_long(f"{len(body)} bytes", context)
    _check_structure(body)
    fields = parse_body(body)
    if len(body) > most:
        media = _media_parts(fields.raw("messages") or fields.raw("input"))
        characters = _characters(fields.values) - sum(map(_characters, media))
        if characters > most:
            raise _too_long(f"{characters} characters", context)
    return fields


def _too_long(size: str, context: int) -> RequestError:
    return RequestError(
        f"request ({size}) exceeds the available context size ({context} tokens) many times over. "
        "Shorten it."
    )


def _check_structure(body: bytearray) -> None:
    """Parsing cannot be interrupted, and takes time and memory by the value, so count first."""
    if len(body) <= MOST_NESTS:
        return
    values = nests = 0
    for syntax in _outside_strings(body):
        values += syntax.count(b",")
        nests += sum(map(syntax.count, (b"[", b"{", b":")))
        if values > MOST_VALUES or nests > MOST_NESTS:
            raise RequestError(
                f"The body has more than {MOST_VALUES} values, or more than {MOST_NESTS} arrays, "
                "objects and fields. Split the request."
            )


def _outside_strings(body: bytearray) -> Iterator[bytes]:
    inside, escape = False, b""
    for start in range(0, len(body), _SCAN_BYTES):
        chunk = (escape + body[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[inside::2])
        inside ^= len(parts) % 2 == 0


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(name) + _characters(item) for name, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _media_parts(items: Any) -> Iterator[Any]:
    """Of messages, in any dialect. Their data does not reach the prompt as text."""
    for item in items if isinstance(items, list) else ():
        match item:
            case {"source": {"type": "base64", "data": data}}:
                yield data
            case {"type": kind} if kind in _MEDIA_PARTS and "role" not in item:
                yield item
            case {"content": parts} | {"output": parts}:
                yield from _media_parts(parts)
