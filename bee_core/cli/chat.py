"""The chat of `bee run`, and its slash commands."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..contracts.errors import BeeError, ContextOverflowError, RequestError
from ..contracts.options import Settings
from ..engine.prompting import Message
from ..engine.results import Result
from ..files import expanded, read_text, replacing, resolved
from ..logs import get_logger
from ..plugins.settings import OptionTable
from . import terminal
from .chat_input import piped_messages, typed_messages

log = get_logger("run")

FORMAT, VERSION = "bee-run-chat", 1
HELP = """\
/clear starts over                    /image FILE attaches a picture
/save FILE keeps this chat            /load FILE goes on with a kept one
/set NAME VALUE changes a setting, such as temp, seed or system; without VALUE it undoes that
Alt-Enter starts a new line, Ctrl-C drops a line or a reply, and Ctrl-D or /exit leaves."""

# Prints the reply to these messages, under these per-request options.
Replier = Callable[[list[Message], Mapping[str, Any]], Result]


def system_messages(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def user_message(words: str, images: Iterable[str]) -> Message:
    parts: list[dict[str, Any]] = [{"type": "image", "image": path} for path in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": words}]}


class Chat:
    def __init__(
        self, reply: Replier, options: OptionTable, settings: Settings, system: str | None
    ) -> None:
        self._reply = reply
        self._options = options
        self._settings = settings
        self._first_system = self._system = system
        self._turns: list[Message] = []
        self._changed: dict[str, str] = {}  # What /set was given, by each option's own name.
        self._images = [str(resolved(path)) for path in settings["image"]]
        self._on_files = {"/image": self._attach, "/save": self._save, "/load": self._load}

    def run(self) -> None:
        interactive = sys.stdin.isatty()
        log.info("Type a message. /help lists the commands, and Ctrl-D leaves.")
        commands = [*self._on_files, "/set", "/clear", "/help", "/exit"]
        history = self._settings["history"]
        for message in typed_messages(commands, history) if interactive else piped_messages():
            if message.strip() in ("/exit", "/quit"):
                return
            try:
                if message.strip() and not self._obey(message.strip()):
                    self._ask(message.lstrip("\n").rstrip())  # Code keeps its indentation.
                    if self._settings["single_turn"]:
                        return
            except (KeyboardInterrupt, BeeError) as fault:
                if not interactive:
                    raise
                # The conversation stays as it was before this turn.
                advice = " Or /clear the chat." if isinstance(fault, ContextOverflowError) else ""
                _say(f"\n{fault}{advice}")

    def _ask(self, words: str) -> None:
        turns, self._images = [*self._turns, user_message(words, self._images)], []
        result = self._reply([*system_messages(self._system), *turns], self._changed)
        answer = {"content": result.content, "reasoning_content": result.reasoning}
        self._turns = [*turns, {"role": "assistant", **answer}]

    def _obey(self, line: str) -> bool:
        """Carry out a command. False if the line is a message, such as "/etc is what?"."""
        name, _, argument = line.partition(" ")
        if name == "/set":
            self._set(*re.split(r"\s*=\s*|\s+", argument.strip(), maxsplit=1))
        elif name in self._on_files and argument:
            self._on_files[name](_typed_path(argument))
        elif line == "/clear":
            self._turns, self._images = [], []
        elif re.fullmatch(r"/[a-z?]+", line):  # /help, or a mistyped command.
            _say(HELP)
        else:
            return False
        return True

    def _attach(self, path: str) -> None:
        if not os.path.exists(expanded(path)):  # noqa: PTH110 - Now, or it would cost a message.
            raise RequestError(f"{path} does not exist. Check the path.")
        self._images.append(str(resolved(path)))  # A saved chat finds it from any folder.

    def _set(self, name: str, value: str = "") -> None:
        if name == "system":
            self._system = value.strip() or self._first_system
        elif name:
            own_name = self._option_name(name, value.strip() or None)
            self._changed.pop(own_name, None)
            if value.strip():
                self._changed[own_name] = value.strip()
        shown = {"system": self._system, **self._changed}
        _say("\n".join(f"{n} = {v}" for n, v in shown.items() if v) or "Nothing is set.")

    def _option_name(self, flag: str, value: str | None) -> str:
        """The own name of the option that a flag sets, once the value has been checked."""
        name = flag.lstrip("-").replace("-", "_")
        for option in self._options.options:
            if name in option.names or f"-{name}" in option.flags:
                self._options.resolve({option.name: value})
                return option.name
        names = ", ".join(option.name for option in self._options.options)
        raise RequestError(f"A chat cannot set {flag!r:.40}. It can set: system, {names}.")

    def _save(self, path: str) -> None:
        if expanded(path).exists() and _saved_chat(path) is None:
            raise RequestError(f"{path} is not a saved chat, so it is kept. Choose another name.")
        saved = {"system": self._system, "settings": self._changed, "messages": self._turns}
        content = json.dumps({"format": FORMAT, "version": VERSION, **saved}, indent=1)
        with replacing(expanded(path)) as partial:
            partial.chmod(0o600)
            partial.write_text(f"{content}\n")
        _say(f"Saved {len(self._turns)} messages to {path}.")

    def _load(self, path: str) -> None:
        match _saved_chat(path):
            case {"version": int(version)} if version > VERSION:
                raise RequestError(f"{path} is from a newer Bee. Upgrade this one to load it.")
            case {
                "system": str() | None as system,
                "settings": dict(changed),
                "messages": list(turns),
            } if all(map(_is_message, turns)):
                self._options.resolve(changed)
                self._system, self._changed, self._turns = system, changed, turns
                _say(f"Loaded {len(turns)} messages from {path}.")
            case _:
                raise RequestError(f"{path} is damaged, or not a chat that /save wrote.")


def _is_message(turn: object) -> bool:
    """Checked before it replaces the chat in progress, as a bad one would fail every reply."""
    match turn:
        case {"role": str(), "content": list(parts)}:
            return all(map(_is_part, parts))
        case {"role": str(), **rest}:
            return isinstance(rest.get("content"), str | None)
    return False


def _is_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()} | {"type": "image", "image": str()}:
            return True
    return False


def _typed_path(argument: str) -> str:
    """A terminal quotes a file that is dropped on it or, on a Mac, escapes its spaces."""
    return re.sub(r"\\(\W)", r"\1", argument.strip().strip("'\""))


def _saved_chat(path: str) -> dict[str, Any] | None:
    try:
        saved = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return None
    return saved if isinstance(saved, dict) and saved.get("format") == FORMAT else None


def _say(text: str) -> None:
    print(terminal.printable(text), file=sys.stderr)
