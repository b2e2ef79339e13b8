"""The prompt of `bee run`: a pipe, files and a question, in that order."""

from __future__ import annotations

import os
import select
import stat
import sys

from ..contracts.errors import ConfigError
from ..contracts.options import Settings
from ..files import read_text
from ..logs import get_logger

log = get_logger("run")

# A program that starts Bee may hand it a pipe that nothing will ever write to or close.
PIPE_WAIT_SECONDS = 5.0
_STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")


def read_prompt(settings: Settings) -> str | None:
    """None asks for a chat."""
    question: str | None = settings["prompt"]
    paths: tuple[str, ...] = settings["file"]
    if question is None and not paths:
        return None
    texts = [(path, _read(path)) for path in paths]
    for path, text in texts:
        if not text.strip() and (question or len(texts) > 1):
            log.warning(f"{'Standard input' if path == '-' else path} is empty.")
    named_files = {*paths, settings["system_prompt_file"]}
    if named_files.isdisjoint(_STANDARD_INPUT) and (piped := _piped_text()).strip():
        texts.insert(0, ("-", piped))
    named = len(texts) > 1 and not settings["raw"]
    parts = [f"{path}:\n{text}" if named and path != "-" else text for path, text in texts]
    prompt = "\n\n".join(filter(None, [*parts, question]))
    if not prompt or (prompt.isspace() and not settings["raw"]):
        raise ConfigError("The prompt is empty. Give some text, or leave out -p and -f to chat.")
    return prompt


def read_system_prompt(settings: Settings) -> str | None:
    system: str | None = settings["system_prompt"]
    if settings["system_prompt_file"] is None:
        return system
    if system is not None:
        raise ConfigError("-sys and -sysf each give the system prompt. Use one of them.")
    return _read(settings["system_prompt_file"])


def _read(path: str) -> str:
    return read_text(path).removesuffix("\n")  # Editors add one unasked.


def _piped_text() -> str:
    """What a pipe or `< FILE` offers, though no flag asked for it."""
    try:
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
    except OSError:  # A program that calls `main` has replaced it.
        return ""
    if stat.S_ISREG(mode):
        # A file that is partly read is a loop's, as in `while read line; do ...; done < FILE`.
        return "" if os.lseek(descriptor, 0, os.SEEK_CUR) else _read("-")
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return ""
    if not select.select([descriptor], [], [], PIPE_WAIT_SECONDS)[0]:
        log.warning(
            f"Nothing came on standard input in {PIPE_WAIT_SECONDS:g} s, so it is left out. "
            "Add `-f -` to wait for it, or `</dev/null` if there is none."
        )
        return ""
    # A loop's pipe looks like any other, and one that stays open would look like a hang.
    if sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        log.info("Reading the pipe to its end, for the prompt. `</dev/null` leaves it alone.")
    return _read("-")
