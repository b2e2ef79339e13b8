"""`bee run`: answer one prompt, or chat."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import attrs

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch, text
from ..engine.engine import Engine
from ..engine.keywords import GenerateOptions
from ..engine.prompting import Message, PromptLike
from ..engine.results import Result
from ..logs import get_logger
from ..planning.memory_plan import size_text
from ..plugins.registry import Registry
from . import reply_flags, terminal
from .chat import Chat, system_messages, user_message
from .run_input import read_prompt, read_system_prompt
from .usage import COMMON

log = get_logger("run")


def run(settings: Settings) -> int:
    prompt, system = read_prompt(settings), read_system_prompt(settings)
    settings, options = settings.with_defaults(spec_type=("auto",)), reply_flags.read(settings)
    if prompt is None:
        if settings["raw"]:
            raise ConfigError("--raw needs a prompt. Give one with -p or -f.")
        _chat(settings, system, options)
        return 0
    if settings["raw"] and (settings["image"] or system or settings["tools"]):
        raise ConfigError(
            "--tools, --image and --system-prompt need the chat template. Leave out --raw."
        )
    # No later prompt could use a checkpoint.
    with Engine(settings.replace(ctx_checkpoints=0)) as engine:
        messages = [*system_messages(system), user_message(prompt, settings["image"])]
        _reply(engine, prompt if settings["raw"] else messages, settings, options)
    return 0


def _chat(settings: Settings, system: str | None, options: GenerateOptions) -> None:
    registry = Registry.discover()
    with Engine(settings, registry) as engine:

        def reply(messages: list[Message], changed: Mapping[str, Any]) -> Result:
            return _reply(engine, messages, settings, {**options, **changed})

        Chat(reply, registry.request_options(), settings, system).run()


def _reply(
    engine: Engine, prompt: PromptLike, settings: Settings, options: Mapping[str, Any]
) -> Result:
    stream = engine.stream(prompt, **options)
    for piece in stream:
        if not settings["json"]:
            terminal.print_reply(piece.text)
    result = stream.result
    if settings["json"]:
        terminal.print_json(attrs.asdict(result))
    elif not result.text.endswith("\n"):
        print()
    sys.stdout.flush()
    if result.stop_detail == "context_full":
        log.warning(f"The reply filled the context of {engine.context_size}. Raise --ctx-size.")
    for report in result.reports.values():
        if report.get("notice"):
            log.warning(report["notice"])
    log.info(_summary(engine, result))
    return result


def _summary(engine: Engine, result: Result) -> str:
    timings, usage = result.timings, engine.usage()
    reused = f" (and {timings['cache_n']} reused)" if timings["cache_n"] else ""
    # The first token comes out of the prompt's pass, so one token alone has no rate.
    reply = f"{timings['predicted_n']} tokens at {timings['predicted_per_second']:.1f}/s"
    parts = [
        f"prompt {timings['prompt_n']} tokens{reused} at {timings['prompt_per_second']:.1f}/s",
        f"reply {'1 token' if timings['predicted_n'] == 1 else reply}",
    ]
    if drafted := timings.get("draft_n"):
        accepted = timings["draft_n_accepted"]
        per_step = (timings["predicted_n"] - 1) / timings["verify_steps"]
        parts.append(
            f"accepted {accepted} of {drafted} drafts ({accepted / drafted:.0%}), "
            f"{per_step:.1f} tokens a step"
        )
    elif engine.strategies:
        parts.append("nothing was worth drafting")
    parts.append(f"cache {size_text(usage.cache_bytes)} of {size_text(usage.cache_capacity_bytes)}")
    return " | ".join(parts)


COMMAND = Command(
    "run",
    "Answer a prompt, or chat if none is given",
    run,
    options=(
        Option(("--prompt", "-p"), text, None, "the prompt"),
        Option(("--file", "-f"), text, (), "a file before the prompt; - is stdin", repeatable=True),
        Option(("--system-prompt", "-sys", "--system"), text, None, "a system message"),
        Option(("--system-prompt-file", "-sysf"), text, None, "the same, from a file"),
        Option(("--single-turn", "-st"), switch, False, "leave the chat after one reply"),
        Option(("--history",), text, None, "keep the lines typed in a chat in this file"),
        Option(("--raw", "-no-cnv", "--no-conversation"), switch, False, "skip the chat template"),
        Option(("--image",), text, (), "attach a picture", repeatable=True),
        *reply_flags.OPTIONS,
        terminal.JSON,
    ),
    loads_engine=True,
    common=(
        *COMMON,
        *("--prompt", "--file", "--system-prompt", "--single-turn", "--raw", "--image"),
        *("--tools", "--json-schema", "--reasoning-budget", "--json"),
    ),
)
