"""A chat's messages: typed at a terminal, or read from a pipe."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator

from ..files import expanded, read_text


def piped_messages() -> Iterator[str]:
    """One to a line. A line that ends in a backslash goes on in the next."""
    message = ""
    for line in _lines():
        message += line.rstrip("\r\n").removeprefix("\ufeff")
        if message.endswith("\\"):
            message = f"{message[:-1]}\n"
        else:
            yield message
            message = ""
    yield message


def _lines() -> Iterable[str]:
    """`< FILE` is read as any file is. A pipe may wait for each reply, so it is not read ahead."""
    is_file = isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.seekable()
    return read_text("-").split("\n") if is_file else sys.stdin


def typed_messages(commands: Iterable[str], history_file: str | None) -> Iterator[str]:
    """With editing, history and completion. A paste is one message, however many its lines."""
    # Late: this takes a tenth of a second, which no other command should pay.
    from prompt_toolkit import PromptSession, completion, history, key_binding, output

    keys = key_binding.KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: key_binding.KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def send_or_go_on(event: key_binding.KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            new_line(event)
        else:
            buffer.validate_and_handle()

    if history_file:
        expanded(history_file).touch(mode=0o600)
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="… ",
        key_bindings=keys,
        history=history.FileHistory(expanded(history_file)) if history_file else None,
        completer=completion.WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=output.create_output(sys.stderr),  # Stdout is for the replies.
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print("Ctrl-D leaves.", file=sys.stderr)
        except EOFError:
            return
