"""`bee run`: answer one prompt, or chat."""

from __future__ import annotations

import re
import sys
from typing import Any

import attrs

from ..contracts.commands import Command
from ..contracts.errors import ConfigError, ContextOverflowError, RequestError
from ..contracts.options import Option, Settings, switch, text
from ..engine.engine import Engine
from ..engine.keywords import GenerateOptions
from ..engine.prompting import Message, PromptLike
from ..engine.results import Result
from ..files import read_text
from ..logs import get_logger
from ..planning.memory_plan import size_text
from . import reply_flags, terminal

log = get_logger("run")

CHAT_HELP = "Type a message. /clear starts over, /image FILE attaches a picture, Ctrl-D leaves."


def run(settings: Settings) -> int:
    prompt, options = _prompt(settings), reply_flags.read(settings)
    if prompt is None:
        if settings["raw"]:
            raise ConfigError("--raw needs a prompt. Give one with -p or -f.")
        with Engine(settings) as engine:
            _chat(engine, settings, options)
        return 0
    if settings["raw"] and (settings["image"] or settings["system_prompt"] or settings["tools"]):
        raise ConfigError(
            "--tools, --image and --system-prompt need the chat template. Leave out --raw."
        )
    # No later prompt could use a checkpoint.
    with Engine(settings.replace(ctx_checkpoints=0)) as engine:
        messages = [*_opening(settings), _user(prompt, settings["image"])]
        _reply(engine, prompt if settings["raw"] else messages, settings, options)
    return 0


def _prompt(settings: Settings) -> str | None:
    if settings["file"] is not None and settings["prompt"] is not None:
        raise ConfigError("-p and -f each give the prompt. Use one of them.")
    prompt: str | None = settings["prompt"]
    if settings["file"] is not None:
        prompt = read_text(settings["file"]).removesuffix("\n")  # Editors add one unasked.
    if prompt == "" or (prompt and prompt.isspace() and not settings["raw"]):
        raise ConfigError("The prompt is empty. Give some text, or leave out -p and -f to chat.")
    return prompt


def _opening(settings: Settings) -> list[Message]:
    system = settings["system_prompt"]
    return [] if system is None else [{"role": "system", "content": system}]


def _user(words: str, images: tuple[str, ...]) -> Message:
    parts: list[dict[str, Any]] = [{"type": "image", "image": path} for path in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": words}]}


def _reply(
    engine: Engine, prompt: PromptLike, settings: Settings, options: GenerateOptions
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


def _chat(engine: Engine, settings: Settings, options: GenerateOptions) -> None:
    interactive = sys.stdin.isatty()
    log.info(CHAT_HELP)
    messages, images = _opening(settings), settings["image"]
    while (line := _read_line(interactive)) not in (None, "/exit", "/quit"):
        if line == "/clear":
            messages, images = _opening(settings), ()
        elif line and line.startswith("/image "):
            images = (*images, line.removeprefix("/image ").strip())
        elif line and re.fullmatch(r"/[a-z?]+", line):  # /help, or a mistyped command.
            print(CHAT_HELP, file=sys.stderr)
        elif line:
            turn, images = [*messages, _user(line, images)], ()
            try:
                result = _reply(engine, turn, settings, options)
                answer = {"content": result.content, "reasoning_content": result.reasoning}
                messages = [*turn, {"role": "assistant", **answer}]
            except (KeyboardInterrupt, RequestError) as fault:
                if not interactive:
                    raise
                # The conversation stays as it was before this turn.
                advice = " Or /clear the chat." if isinstance(fault, ContextOverflowError) else ""
                print(terminal.printable(f"\n{fault}{advice}"), file=sys.stderr)


def _read_line(interactive: bool) -> str | None:
    """The next message. A line that ends in a backslash goes on in the next."""
    if interactive:
        import readline  # noqa: F401 - Importing it gives `input` editing and history.
    lines: list[str] = []
    try:
        while (line := input(("… " if lines else "> ") * interactive).rstrip("\r")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) or None
    return "\n".join([*lines, line]).removeprefix("\ufeff").strip()


COMMAND = Command(
    "run",
    "Answer a prompt, or chat if none is given",
    run,
    options=(
        Option(("--prompt", "-p"), text, None, "the prompt"),
        Option(("--file", "-f"), text, None, "read the prompt from a file; - is stdin"),
        Option(("--system-prompt", "-sys", "--system"), text, None, "a system message"),
        Option(("--raw", "-no-cnv", "--no-conversation"), switch, False, "skip the chat template"),
        Option(("--image",), text, (), "attach a picture", repeatable=True),
        *reply_flags.OPTIONS,
        terminal.JSON,
    ),
    loads_engine=True,
)
