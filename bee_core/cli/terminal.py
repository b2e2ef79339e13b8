"""Where the program's words go: results to stdout; logs and progress to stderr."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import progress
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, choice, integer, switch, text
from ..files import expanded
from ..logs import get_logger

log = get_logger("cli")

_logging = partial(Option, group="logging")
OPTIONS = (
    _logging(("--verbose", "-v", "--log-verbose"), switch, False, "log everything"),
    _logging(("--verbosity", "-lv", "--log-verbosity"), integer(0), 3,
             "1 logs errors, 2 warnings too, 3 progress, 4 everything"),
    _logging(("--log-disable",), switch, False, "log nothing but a final error"),
    _logging(("--log-file",), text, None, "also append the log to this file"),
    _logging(("--log-timestamps",), switch, False, "begin each line with the time"),
    _logging(("--log-colors",), choice("on", "off", "auto"), "auto", "on, off or auto"),
)  # fmt: skip
JSON = Option(("--json",), switch, False, "print the result as JSON")

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_PIPE_WIDTH = 200  # Wide enough that `grep` finds a row on one line.
_COLOURS = {logging.WARNING: 33, logging.ERROR: 31}  # Yellow and red; the rest is dim.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the newline.


def printable(text: str) -> str:
    """Without the characters that a terminal obeys: ESC is shown as \\x1b."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def print_reply(text: str) -> None:
    """A model's words, at once. A pipe or a file gets them exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


class _Format(logging.Formatter):
    def __init__(self, timestamps: bool, colours: bool) -> None:
        super().__init__()
        self._timestamps = timestamps
        self._colours = colours

    def format(self, record: logging.LogRecord) -> str:
        line = printable(super().format(record))
        if record.levelno >= logging.WARNING:
            line = f"{record.levelname.lower()}: {line}"
        if self._timestamps:
            line = f"{self.formatTime(record)} {line}"
        return f"\x1b[{_COLOURS.get(record.levelno, 2)}m{line}\x1b[0m" if self._colours else line


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Say once that the disk is full, rather than print a traceback for each line."""
        logging.getLogger("bee").removeHandler(self)
        log.warning(f"Cannot write to {self.baseFilename} any more: {sys.exception()}")


class _Holder(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Those given while the flags are read, when the log has nowhere to go yet."""
    logger, holder = logging.getLogger("bee"), _Holder()
    logger.addHandler(holder)
    try:
        yield holder.messages
    finally:
        logger.removeHandler(holder)


def prepare_streams() -> None:
    """Text is UTF-8 whatever the locale, and a stream that was closed is an empty one."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115 - Open until the exit.
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            with contextlib.suppress(io.UnsupportedOperation):  # It has already been read from.
                stream.reconfigure(encoding="utf-8", errors="replace")


def drop_unwritable_output() -> None:
    """Python would try it again at exit, and complain with a status of its own."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def start(settings: Settings) -> None:
    level = 4 if settings["verbose"] else 0 if settings["log_disable"] else settings["verbosity"]
    welcome = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    colours = {"on": True, "off": False, "auto": welcome}[settings["log_colors"]]
    handlers: list[tuple[logging.Handler, bool]] = [(logging.StreamHandler(), colours)]
    if path := settings["log_file"]:
        try:
            handlers.append((_LogFile(expanded(path), encoding="utf-8", errors="replace"), False))
        except OSError as fault:
            raise ConfigError(
                f"Cannot write {path}: {fault.strerror}. Change --log-file."
            ) from None
    logger = logging.getLogger("bee")
    logger.setLevel(_LEVELS[min(level, 4)])
    logger.handlers.clear()
    for handler, coloured in handlers:
        handler.setFormatter(_Format(settings["log_timestamps"], coloured))
        logger.addHandler(handler)
    progress.enable(level >= 3)


def print_json(value: Any) -> None:
    encoded = json.dumps(value, ensure_ascii=False)  # It leaves DEL and the C1 controls raw.
    print(_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", encoded))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    """Print a table whose last `numbers` columns are aligned to the right."""
    from rich import box, console, table, text  # Late: `bee run` prints no table.

    shown = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        shown.add_column(title, justify="right" if index >= len(header) - numbers else "left")
    for row in rows:
        shown.add_row(*(text.Text(printable(cell)) for cell in row))
    screen = console.Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with screen.capture() as captured:
        screen.print(shown)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n")
