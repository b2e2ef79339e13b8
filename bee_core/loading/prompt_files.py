"""Read a set of prompts: JSON lines as benchmarks publish them, or one prompt to a line."""

from __future__ import annotations

import gzip
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from ..contracts.errors import RequestError
from .text_files import MAX_BYTES, read_text

_TEXT_FIELDS = ("turns", "prompt", "question", "instruction", "text")


class Prompt(NamedTuple):
    text: str
    category: str  # Its own, or else the file's name.


def read_prompts(path: str | Path) -> list[Prompt]:
    """The file may be gzipped. Of a conversation in `turns`, the first turn is taken."""
    path = Path(path).expanduser()
    text = _unzipped(path) if path.suffix == ".gz" else read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise RequestError(f"{path} holds no prompts. Put one on each line.")
    category = path.name.partition(".")[0] or "prompts"
    if ".jsonl" not in path.suffixes and _record(lines[0][1]) is None:
        return [Prompt(line.strip(), category) for _, line in lines]
    return [_prompt(_record(line), category, f"Line {number} of {path}") for number, line in lines]


def _unzipped(path: Path) -> str:
    try:
        with gzip.open(path) as packed, tempfile.TemporaryDirectory() as folder:
            plain = Path(folder, path.stem)
            plain.write_bytes(packed.read(MAX_BYTES + 1))
            return read_text(plain)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"Cannot read {path}: {reason}. Check the file.") from None


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _prompt(record: dict[str, Any] | None, category: str, place: str) -> Prompt:
    text = next((record[field] for field in _TEXT_FIELDS if record and field in record), None)
    if isinstance(text, list) and text:
        text = text[0]
    if record is None or not isinstance(text, str) or not text.strip():
        raise RequestError(
            f"{place} holds no prompt. Give a JSON object with one of: {', '.join(_TEXT_FIELDS)}."
        )
    return Prompt(text, str(record.get("category") or category))
