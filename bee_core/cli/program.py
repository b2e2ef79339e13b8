"""The program: pick the command, run it, and turn a fault into one line and an exit status."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from collections.abc import Sequence

from ..contracts.commands import Command
from ..contracts.errors import BeeError, ConfigError
from ..logs import get_logger
from ..plugins.registry import Registry
from . import terminal, usage
from .arguments import HELP_FLAGS, Arguments

log = get_logger("cli")

REFUSED, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def run(words: Sequence[str]) -> int:
    terminal.prepare_streams()
    try:
        status = _dispatch(list(words))
        sys.stdout.flush()  # A full disk must show in the status.
        return status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # As with `bee run | head`.
        return PIPE_CLOSED
    except BeeError as fault:
        message = str(fault)
    except MemoryError:
        message = "Out of memory. Lower --ctx-size, or see `bee plan` for what would fit."
    except OSError as fault:
        message = ": ".join(map(str, filter(None, (fault.strerror or fault, fault.filename))))
    finally:
        terminal.drop_unwritable_output()
    print("error:", terminal.printable(" ".join(message.splitlines())), file=sys.stderr)
    return REFUSED


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        print(f"bee {importlib.metadata.version('bee-core')}")
        return 0
    registry = Registry.discover()
    if not words or words[0] in HELP_FLAGS or words == ["help"]:
        print(usage.overview(registry.commands.values()))
        return 0
    if words[0] == "help":
        words = [*words[1:], "--help"]
    if words[0] not in registry.commands and set(words[1:]) <= set(HELP_FLAGS):
        group = [each for name, each in registry.commands.items() if name.split()[0] == words[0]]
        if len(group) > 1:
            print(usage.overview(group))
            return 0
    command = _find(registry, words)
    arguments = Arguments(registry, command)
    with terminal.held_warnings() as held:
        settings = arguments.parse(words[len(command.name.split()) :], os.environ)
    terminal.start(settings)
    for notice in dict.fromkeys([*registry.skipped(), *held, *arguments.notices]):
        log.warning(notice)
    return command.run(settings)


def _find(registry: Registry, words: list[str]) -> Command:
    for name in (" ".join(words[:2]), words[0]):
        if name in registry.commands:
            return registry.commands[name]
    if words[0].startswith("-"):
        advice = "The command comes first, as in `bee run -m model.gguf`."
    elif longer := [name for name in registry.commands if words[0] in name.split()]:
        advice = f"Did you mean {' or '.join(longer)}?"
    else:
        advice = " ".join([registry.way_out(words[0], registry.commands), *registry.skipped()])
    commands = ", ".join(registry.commands)
    raise ConfigError(f"Unknown command {words[0]!r:.60}. Bee has: {commands}. {advice}".strip())
