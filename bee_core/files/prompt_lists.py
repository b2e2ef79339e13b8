"""Read a set of prompts: JSON as benchmarks publish it, or one prompt to a line."""

from __future__ import annotations

import gzip
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ..contracts.errors import RequestError
from .paths import expanded
from .text import MAX_BYTES, decode_text, read_text

_TEXT_FIELDS = ("turns", "prompt", "question", "instruction", "text")


class ListedPrompt(NamedTuple):
    text: str
    category: str  # Its own, or else the file's name.


def read_prompts(path: str | Path) -> list[ListedPrompt]:
    """The file may be gzipped. Of a conversation in `turns`, the first turn is taken."""
    path = expanded(path)
    suffixes, category = [each.lower() for each in path.suffixes], path.name.partition(".")[0]
    text = _unzipped(path) if suffixes[-1:] == [".gz"] else read_text(path)
    records = _records(text, path, is_json=".json" in suffixes or ".jsonl" in suffixes)
    if not records:
        raise RequestError(f"{path} holds no prompts. Put one on each line.")
    return [_prompt(record, category or "prompts", place) for place, record in records.items()]


def _unzipped(path: Path) -> str:
    try:
        with gzip.open(path) as packed:
            return decode_text(packed.read(MAX_BYTES + 1), str(path))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"Cannot read {path}: {reason}. Check the file.") from None


def _records(text: str, path: Path, is_json: bool) -> dict[str, Any]:
    """The items of a JSON array, or the lines, each under its place in the file."""
    if isinstance(items := _json_or_none(text), list):
        return {f"Item {number} of {path}": item for number, item in enumerate(items, 1)}
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    lines = {f"Line {number} of {path}": line for number, line in numbered if line}
    first = next(iter(lines.values()), "")
    if first in ("[", "{") or (is_json and first.startswith("[")):
        return {str(path): _json(text, str(path))}  # One object over many lines, or a broken array.
    if is_json or isinstance(_json_or_none(first), dict):
        return {place: _json(line, place) for place, line in lines.items()}
    return lines


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("line 1 column", "column")
        raise RequestError(f"{place} is not valid JSON ({reason:.100}). Mend it.") from None


def _json_or_none(text: str) -> Any:
    try:
        return _json(text, "")
    except RequestError:
        return None


def _prompt(record: Any, category: str, place: str) -> ListedPrompt:
    fields = record if isinstance(record, dict) else {"text": record}
    text = next((fields[name] for name in _TEXT_FIELDS if name in fields), None)
    if isinstance(text, list) and text:
        text = text[0]
    if not isinstance(text, str) or not text.strip():
        raise RequestError(
            f"{place} holds no prompt. Give a JSON object with one of: {', '.join(_TEXT_FIELDS)}."
        )
    # JSON can spell half a character, which could not be printed.
    return ListedPrompt(
        text, str(fields.get("category") or category).encode(errors="replace").decode()
    )
