"""Where the program's words go: results to stdout; logs and progress to stderr."""

from __future__ import annotations

import io
import json
import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .. import progress
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, choice, integer, switch, text

OPTIONS = (
    Option(("--verbose", "-v", "--log-verbose"), switch, False, "log everything", "logging"),
    Option(
        ("--verbosity", "-lv", "--log-verbosity"), integer(0), 3,
        "1 logs errors, 2 warnings too, 3 progress, 4 everything", "logging",
    ),
    Option(("--log-disable",), switch, False, "log nothing but a final error", "logging"),
    Option(("--log-file",), text, None, "also append the log to this file", "logging"),
    Option(("--log-timestamps",), switch, False, "begin each line with the time", "logging"),
    Option(("--log-colors",), choice("on", "off", "auto"), "auto", "on, off or auto", "logging"),
)  # fmt: skip
JSON = Option(("--json",), switch, False, "print the result as JSON")

_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_COLOURS = {logging.WARNING: 33, logging.ERROR: 31}  # Yellow and red; the rest is dim.


class _Format(logging.Formatter):
    def __init__(self, timestamps: bool, colours: bool) -> None:
        super().__init__()
        self._timestamps = timestamps
        self._colours = colours

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        if record.levelno >= logging.WARNING:
            line = f"{record.levelname.lower()}: {line}"
        if self._timestamps:
            line = f"{self.formatTime(record)} {line}"
        return f"\x1b[{_COLOURS.get(record.levelno, 2)}m{line}\x1b[0m" if self._colours else line


def start(settings: Settings) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(
            stream, io.TextIOWrapper
        ):  # A reply may hold any character; a locale may not.
            stream.reconfigure(encoding="utf-8", errors="replace")
    level = 4 if settings["verbose"] else 0 if settings["log_disable"] else settings["verbosity"]
    colours = {"on": True, "off": False, "auto": sys.stderr.isatty()}[settings["log_colors"]]
    handlers: list[tuple[logging.Handler, bool]] = [(logging.StreamHandler(), colours)]
    if path := settings["log_file"]:
        try:
            handlers.append((logging.FileHandler(path, encoding="utf-8"), False))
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
    print(json.dumps(value, ensure_ascii=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> None:
    """Print a table whose last `numbers` columns are aligned to the right."""
    from rich import box, console, table, text  # Late: `bee run` prints no table.

    shown = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        shown.add_column(title, justify="right" if index >= len(header) - numbers else "left")
    for row in rows:
        shown.add_row(*map(text.Text, row))
    console.Console(width=None if sys.stdout.isatty() else 160).print(shown)
