"""The grammars of one request: for its whole answer, and for the arguments of any call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from bee_core import RequestError
from bee_core.contracts.model import Vocabulary
from bee_core.contracts.replies import ReplyFormat, ReplyOptions, Tool

from . import gbnf
from .arguments import ArgumentRules
from .json_rules import json_rule, usable
from .lark import Lark, either, literal

Warn = Callable[[str], None]


@attrs.frozen
class Grammars:
    answer: str  # Empty if the answer is free.
    # It starts with a tool's name and a newline, which are not the model's; then the arguments.
    arguments: str
    one_call: bool


def build(
    vocabulary: Vocabulary,
    form: ReplyFormat,
    options: ReplyOptions,
    tools: Sequence[Tool],
    required: bool,
    several: bool,
    warn: Warn,
) -> Grammars:
    lark = Lark()
    rules = {tool.name: _arguments(lark, form, tool, warn) for tool in tools}
    answers = []
    if options.grammar:
        answers.append(f"{form.before_answer} {gbnf.to_lark(options.grammar, lark, vocabulary)}")
    elif options.json_schema is not None and not required:
        if not isinstance(options.json_schema, Mapping):
            raise RequestError("'json_schema' must be a JSON schema, as an object.")
        schema = usable(dict(options.json_schema), options.strict, "The JSON schema", warn)
        answers.append(f"{form.before_answer} {lark.rule(json_rule(schema, options.strict))}")
    if tools and (required or answers):
        answers.append(_calls(lark, form, rules, several))

    def grammar(starts: list[str]) -> str:
        return "\n".join([f"start: {either(starts)}", *lark.lines]) if starts else ""

    # A token may reach past the end of the arguments.
    by_name = [f"{literal(name + chr(10))} {rule} /(?s:.+)/?" for name, rule in rules.items()]
    return Grammars(grammar(answers), grammar(by_name), not several)


def _arguments(lark: Lark, form: ReplyFormat, tool: Tool, warn: Warn) -> str:
    owner = f"The tool {tool.name!r}"

    def unenforced(what: str) -> None:
        if tool.strict:
            raise RequestError(
                f"{owner} is strict, and the {form.name} format cannot enforce {what}. "
                "Leave out that limit, or 'strict'."
            )
        warn(f"{owner} is not enforced in full: the {form.name} format cannot enforce {what}.")

    schema = usable(tool.schema | {"type": "object"}, tool.strict, owner, warn)
    return form.arguments(ArgumentRules(lark, schema, tool.strict, unenforced))


def _calls(lark: Lark, form: ReplyFormat, rules: Mapping[str, str], several: bool) -> str:
    spelled = [
        form.call.replace("{arguments}", rule).replace("{name}", literal(name))
        for name, rule in rules.items()
    ]
    call, (before, after) = lark.rule(either(spelled)), form.around_calls
    more = f"({form.between_calls} {call})*" if several else ""
    return rf"{before} {call} {more} {after} /\n{{1,2}}/?"
