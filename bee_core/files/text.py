"""Read a prompt or a corpus, however an editor saved it."""

from __future__ import annotations

import codecs
import contextlib
import math
import os
import re
import sys

from ..contracts.errors import RequestError
from ..logs import get_logger
from .paths import expanded

log = get_logger("loading")

MAX_BYTES = 256 << 20  # Far beyond any context. It stops a model or a device given by mistake.

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WITH_NULS = ["utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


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
    has_nuls = b"\0" in data
    if not has_nuls:  # Valid UTF-8 is not left to a guess, which takes a short "»" for "Â»".
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode()
    import charset_normalizer  # Late: most runs read only UTF-8.

    if data.startswith(_MARKS):
        encodings, most_noise = ["utf_8", "utf_16", "utf_32"], math.inf
    else:  # Other code pages are left out, since short texts in them cannot be told apart.
        encodings, most_noise = (_WITH_NULS, 1.0) if has_nuls else (["cp1252"], 0.5)
    found = charset_normalizer.from_bytes(data, threshold=most_noise, cp_isolation=encodings)
    readings = [reading for reading in found if reading.chaos < most_noise]
    if not readings:
        raise RequestError(f"{name} is binary, damaged or in another encoding. Save it as UTF-8.")
    best = max(readings, key=lambda reading: _plainness(str(reading)))
    if best.encoding == "cp1252":
        log.warning(f"{name} is not UTF-8, so it was read as Windows-1252.")
    return str(best)


def _plainness(text: str) -> tuple[int, int]:
    """In the wrong width or byte order, white space and ASCII turn into other scripts."""
    return sum(map(text.count, " \r\n")), len(text.encode("ascii", "ignore"))
