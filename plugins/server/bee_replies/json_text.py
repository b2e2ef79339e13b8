"""JSON as models write it, and as clients are sent it."""

from __future__ import annotations

import json
from typing import Any, NoReturn

from bee_core.contracts.replies import Json

# Templates write the values of earlier calls as Python does, and models copy them.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaped(text: str) -> str:
    return dump(text)[1:-1]


def parse_json(text: str) -> Any:
    """The JSON value that `text` spells, or else `text` itself."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(word)

    try:
        value = json.loads(text, parse_constant=refuse, strict=False)
        dump(value)  # 1e999 parses, but cannot be sent on.
    except (ValueError, RecursionError):
        return text
    return value


def parse_word(text: str) -> Any:
    """The same, with Python's spellings too."""
    return _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else parse_json(text)


def arguments_object(arguments: object) -> Json:
    """A call's arguments as an object, whatever a model or a client made of them."""
    parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    if isinstance(parsed, dict):
        return parsed
    return {"arguments": parsed} if parsed else {}
