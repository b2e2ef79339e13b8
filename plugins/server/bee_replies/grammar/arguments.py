"""Rules for a call's arguments. llguidance's own would fix the order of an object's keys."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from bee_core.contracts.replies import Json, Tags

from .. import schemas
from ..json_text import dump
from . import strings
from .json_rules import SPACE, json_rule
from .lark import MOST_TRACKED, Lark, either, literal, pattern

_INTEGER = r"-?(0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# The reader mends raw newlines and stray backslashes. To forbid them would change the text.
_STRING = r'"([^"\\]|\\(?s:.))*"'
_BARE_KEY = r"[^\s:,{}\[\]<][^:,{}\[\]<\n]*"
_NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_LIMITS = ("minLength", "maxLength", "pattern", "format")
_OBJECT_LIMITS = ("patternProperties", "minProperties", "maxProperties")


class ArgumentRules:
    """The `GrammarRules` of one tool. `unenforced` is told of each limit that is left out."""

    def __init__(
        self, lark: Lark, schema: Json, strict: bool, unenforced: Callable[[str], None]
    ) -> None:
        self._lark = lark
        self._root = schema
        self._strict = strict
        self._unenforced = unenforced
        self._quote = ""
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Json]] = []

    def json(self, quote: str = "") -> str:
        self._quote = quote
        return self._finish(self._value(self._root))

    def tagged(self, tags: Tags) -> str:
        forms = [self._tagged(each, tags) for each in schemas.alternatives(self._root, self._root)]
        return self._finish(either(forms))

    def _value(self, schema: object) -> str:
        """The name of a rule that is written later, since a schema may contain itself."""
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._lark.new_name()
            self._pending.append((self._names[key], schema if isinstance(schema, dict) else {}))
        return self._names[key]

    def _finish(self, expression: str) -> str:
        while self._pending:
            name, schema = self._pending.pop()
            self._lark.lines.append(f"{name}: {self._body(schema)}")
        return self._lark.rule(expression)

    def _body(self, given: Json) -> str:
        schema = schemas.merged(given, self._root)
        if schema is None:
            return self._in_order(given, "allOf")
        if branches := schemas.branches(schema):
            return either([self._value(schemas.merged(b, self._root) or b) for b in branches])
        if values := schemas.choices(schema):
            return either([self._constant(value) for value in values])
        return either([self._kind(kind, schema) for kind in schemas.kinds(schema)])

    def _kind(self, kind: str, schema: Json) -> str:
        match kind:
            case "null":
                return self._constant(None)
            case "boolean":
                return either([self._constant(True), self._constant(False)])
            case "integer" | "number":
                if limits := _only(schema, _NUMBER_LIMITS):
                    return self._leaf(kind, limits)
                return pattern(_INTEGER if kind == "integer" else _NUMBER)
            case "string":
                return self._string(schema)
            case "array":
                return self._array(schema)
        return self._object(schema)

    def _constant(self, value: object) -> str:
        if isinstance(value, dict):
            members = {name: {"const": each} for name, each in value.items()}
            schema = {"properties": members, "required": [*members], "additionalProperties": False}
            return self._object(schema)
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            return self._array({"prefixItems": items, "items": False, "minItems": len(items)})
        if self._quote and isinstance(value, str):
            return literal(self._quote + value + self._quote)
        spellings = {dump(value), json.dumps(value), *([str(value)] if self._quote else [])}
        return either([literal(each) for each in sorted(spellings)])

    def _string(self, schema: Json) -> str:
        if self._quote:
            return f"{literal(self._quote)} {self._text(schema, re.escape(self._quote))}"
        limits = _only(schema, _STRING_LIMITS)
        return self._leaf("string", limits) if limits else pattern(_STRING)

    def _array(self, schema: Json) -> str:
        comma, close = pattern(f" ?,{SPACE}"), pattern(rf"{SPACE}\]")
        prefix, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # The older way to write a tuple.
            prefix, rest = rest, schema.get("additionalItems", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if rest is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        items = (list(prefix) or [rest])[: None if most is None else int(most)]
        ending = close
        if most is None or most > len(items):
            counts = (
                f"{max(0, least - len(items))},{'' if most is None else int(most) - len(items)}"
            )
            ending = f"({comma} {self._value(rest)}){{{counts}}} {close}"
        for place in reversed(range(len(items))):
            going_on = f"{comma if place else ''} {self._value(items[place])} {ending}"
            ending = self._lark.rule(going_on if place < least else f"{going_on} | {close}")
        opening = pattern(rf"\[{SPACE}")
        return f"{opening} {ending}"

    def _object(self, schema: Json) -> str:
        if limits := _only(schema, _OBJECT_LIMITS):
            return self._in_order(schema | {"type": "object"}, ", ".join(limits))
        colon, comma, close = map(pattern, (f" ?:{SPACE}", f" ?,{SPACE}", rf"{SPACE}\}}"))

        def keys(name: str) -> str:
            return literal(name) if self._quote else self._constant(name)

        def member(key: str, value: object) -> tuple[str, str]:
            pair = self._lark.rule(f"{key} {colon} {self._value(value)}")
            return f"{pair} {comma}", f"{pair} {close}"

        other_key = pattern(_BARE_KEY if self._quote else _STRING)
        members = self._members(schema, keys, other_key, member)
        empty = [] if schemas.required(schema) else [close]
        return pattern(rf"\{{{SPACE}") + " " + either(members + empty)

    def _members(
        self,
        schema: Json,
        key: Callable[[str], str],
        other_key: str,
        member: Callable[[str, Json], tuple[str, str]],
    ) -> list[str]:
        """As in llama.cpp, an object that lists its properties has no others unless it says so."""
        listed, required = schemas.properties(schema), schemas.required(schema)
        names = [n for n in dict.fromkeys([*required, *listed]) if listed.get(n) is not False]
        if len(required) > MOST_TRACKED:
            self._unenforced(f"more than {MOST_TRACKED} required properties")
        extra, others = schema.get("additionalProperties", not listed), None
        if extra is not False:
            if names:
                other_key = self._lark.terminal(f"{other_key} & ~{either([*map(key, names)])}")
            others = member(other_key, extra)
        if not names and not others:
            return []
        members = [member(key(name), listed.get(name, {})) for name in names]
        count = min(len(set(required)), MOST_TRACKED)
        return [self._lark.rule(self._lark.any_order(members, count, others))]

    def _tagged(self, schema: Json, tags: Tags) -> str:
        more, last = pattern(rf"\n?{tags.key}"), pattern(rf"\n?{tags.end}")

        def member(key: str, value: Json) -> tuple[str, str]:
            opening = pattern(tags.value + (r"\n?" if tags.padded else ""))
            text, unlimited = self._tagged_value(value if isinstance(value, dict) else {}, tags)
            forms = [[f"{text} {more}"], [f"{text} {last}"]]
            if unlimited and tags.padded:  # Models sometimes leave out a value's last newline.
                for form, after in zip(forms, (tags.key, tags.end), strict=True):
                    ending = pattern(rf"{tags.value_end}\s{{0,16}}{after}")
                    form.append(self._lark.lazy(f"{strings.ANY_TEXT} {ending}"))
            return f"{key} {opening} {either(forms[0])}", f"{key} {opening} {either(forms[1])}"

        members = self._members(schema, literal, r"/[^<>\n]{1,128}/", member)
        empty = [] if schemas.required(schema) else [last]
        return either([f"{more} {each}" for each in members] + empty)

    def _tagged_value(self, schema: Json, tags: Tags) -> tuple[str, bool]:
        """A value with its closing tag, and whether it may be any text."""
        pad = r"\n?" if tags.padded else ""
        end, options = pattern(pad + tags.value_end), schemas.alternatives(schema, self._root)
        kinds = set(schemas.kinds(*options))
        listed = [value for each in options for value in schemas.choices(each)]
        unlisted = [each for each in options if not schemas.choices(each)]
        words = [value for value in listed if not isinstance(value, dict | list)]
        words += [w for w in (None, True, False) if schemas.kind_of(w) in schemas.kinds(*unlisted)]
        spellings = {form for w in words for form in (str(w), w if isinstance(w, str) else dump(w))}
        # One terminal for a word and its tag: the lexer cannot tell where "a" of "a<b" ends.
        forms = [self._lark.terminal(f"{literal(word)} {end}") for word in sorted(spellings)]
        if not (open_texts := [each for each in unlisted if "string" in schemas.kinds(each)]):
            others = unlisted + [{"const": v} for v in listed if isinstance(v, dict | list)]
            return either(forms + [f"{self._value(each)} {end}" for each in others]), False
        limits = [_only(each, _STRING_LIMITS) for each in open_texts]
        if all(limits) and kinds <= {"string", "null"}:
            return either(forms + [self._text(each, tags.value_end, pad) for each in limits]), False
        if all(limits):
            self._unenforced("limits on a string that may also be of another type")
        closing = rf"\n{tags.value_end}\n" if tags.padded else tags.value_end
        return self._lark.lazy(f"{strings.ANY_TEXT} {pattern(closing)}"), True

    def _text(self, schema: Json, end: str, pad: str = "") -> str:
        """Unquoted text within the schema's limits, and the tag after it."""
        return self._lark.lazy(strings.text(schema, end, pad, self._strict, self._unenforced))

    def _leaf(self, kind: str, limits: Json) -> str:
        return self._lark.rule(json_rule({"type": kind, **limits}, self._strict))

    def _in_order(self, schema: Json, keywords: str) -> str:
        """What these rules cannot express is left to llguidance, which keeps keys in order."""
        if self._quote:
            self._unenforced(keywords)
            return self._value({})
        return self._lark.rule(json_rule(schemas.standalone(schema, self._root), self._strict))


def _only(schema: Json, keywords: tuple[str, ...]) -> Json:
    return {key: schema[key] for key in keywords if key in schema}
