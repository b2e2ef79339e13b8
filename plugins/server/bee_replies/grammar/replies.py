"""The grammars of one request: for its whole answer, and for the arguments of any call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from bee_core import RequestError
from bee_core.contracts.model import Vocabulary
from bee_core.contracts.replies import ReplyFormat, Tool

from . import gbnf
from .arguments import ArgumentRules
from .json_rules import json_rule, usable
from .lark import Lark, either, literal

Warn = Callable[[str], None]


@attrs.frozen
class Wanted:
    """What the grammars are made from, and a key to keep them by. The order of keys matters."""

    form: ReplyFormat
    tools: Sequence[Tool] = attrs.field(eq=repr)
    required: bool
    several: bool
    schema: object = attrs.field(eq=repr)
    strict: bool
    gbnf: str | None = attrs.field(eq=repr)


@attrs.frozen
class Grammars:
    answer: str  # Empty if the answer is free.
    # It starts with a tool's name and a newline, which are not the model's; then the arguments.
    arguments: str
    one_call: bool
    warnings: Sequence[str]


def build(vocabulary: Vocabulary, wanted: Wanted) -> Grammars:
    lark, form, warnings = Lark(), wanted.form, list[str]()
    rules = {tool.name: _arguments(lark, form, tool, warnings.append) for tool in wanted.tools}
    answers = []
    if wanted.gbnf:
        answers.append(f"{form.before_answer} {gbnf.to_lark(wanted.gbnf, lark, vocabulary)}")
    elif wanted.schema is not None and not wanted.required:
        if not isinstance(wanted.schema, Mapping):
            raise RequestError("'json_schema' must be a JSON schema, as an object.")
        schema = usable(dict(wanted.schema), wanted.strict, "The JSON schema", warnings.append)
        answers.append(f"{form.before_answer} {lark.rule(json_rule(schema, wanted.strict))}")
    if rules and (wanted.required or answers):
        answers.append(_calls(lark, form, rules, wanted.several))

    def grammar(starts: list[str]) -> str:
        return "\n".join([f"start: {either(starts)}", *lark.lines]) if starts else ""

    # A token may reach past the end of the arguments.
    by_name = [f"{literal(name + chr(10))} {rule} /(?s:.+)/?" for name, rule in rules.items()]
    return Grammars(grammar(answers), grammar(by_name), not wanted.several, warnings)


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
