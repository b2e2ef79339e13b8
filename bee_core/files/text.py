"""Read a prompt or a corpus, however an editor saved it."""

from __future__ import annotations

import codecs
import os
import re
import sys

from ..contracts.errors import RequestError
from ..logs import get_logger
from .paths import expanded

log = get_logger("loading")

MAX_BYTES = 256 << 20  # Far beyond any context. It stops a model or a device given by mistake.

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, or of standard input for "-", with every line ending as "\\n"."""
    name = "Standard input" if path == "-" else os.fspath(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with expanded(path).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """The same, from bytes that have been read. `name` is for messages."""
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MB. Pass a text file.")
    text = _decode(data, name).lstrip("\ufeff").removesuffix("\x1a")  # DOS's end-of-file mark.
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data and not _has_stray_nuls(data):
        encoding = _wide_encoding(data)
        if encoding is None:
            raise _not_text(name)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding is None and _has_controls(data):
            raise _not_text(name) from None
        if encoding is None and _looks_western(data):
            log.warning(f"{name} is not UTF-8, so it was read as Windows-1252.")
            return data.decode("cp1252")
        line = data[: error.start].decode(error.encoding).count("\n") + 1
        raise RequestError(
            f"{name} is not valid {error.encoding.upper()} on line {line}. Save it as UTF-8."
        ) from None


def _has_controls(data: bytes) -> bool:
    return _CONTROLS.search(data[:4096].decode("latin-1")) is not None


def _has_stray_nuls(data: bytes) -> bool:
    """A crash or a terminal can leave a few in a log that is otherwise clean UTF-8."""
    rest = data.replace(b"\0", b"")
    clean = not _has_controls(rest) and "\ufffd" not in rest.decode(errors="replace")
    return clean and data.count(0) * 10 < len(data)


def _not_text(name: str) -> RequestError:
    return RequestError(f"{name} holds binary data. Pass a plain text file.")


def _wide_encoding(data: bytes) -> str | None:
    """Unmarked UTF-16 or UTF-32: the clean reading with the most white space, then ASCII."""
    scores = {}
    for _, encoding in _MARKS[:-1]:
        try:
            text = data.decode(encoding)[:4096]
        except UnicodeDecodeError:
            continue
        if not _CONTROLS.search(text):
            plain = text.encode("ascii", "ignore")
            scores[encoding] = (sum(map(plain.count, b" \r\n")), len(plain))
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best][1] else None


def _looks_western(data: bytes) -> bool:
    """Accents stand alone or in pairs; other scripts' code pages and damaged UTF-8 do not."""
    has_utf8 = not data.decode(errors="ignore").isascii()
    return not has_utf8 and not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
