"""A client's JSON schema as a Lark rule: fitted to what llguidance can enforce, or refused."""

from __future__ import annotations

import json
from collections.abc import Callable

import llguidance

from bee_core import RequestError
from bee_core.contracts.replies import Json

from .. import schemas
from .matchers import one_line

# llguidance's time and stack grow with a schema's size.
MOST_SCHEMA_VALUES, LONGEST_SCHEMA = 4096, 131072

# White space is bounded, since a model that is unsure what comes next will pad for ever.
_ONE_SPACE = r"(?: |\n[ \t]{0,32})"
SPACE = f"{_ONE_SPACE}?"
_JSON_STYLE = {"whitespace_pattern": _ONE_SPACE, "json_allow_general_unicode_escapes": True}
_COMBINERS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")
_LIMITS = ("pattern", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MOST_CHECKS = 200  # In search of the field at fault.


def usable(schema: Json, strict: bool, owner: str, warn: Callable[[str], None]) -> Json:
    """The schema to enforce. Unless it is strict, limits that cannot be enforced are dropped."""
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{owner} is not JSON: {error}.") from None
    if len(text) > LONGEST_SCHEMA or schemas.size(schema) > MOST_SCHEMA_VALUES:
        raise RequestError(
            f"{owner} is too large. Keep to {MOST_SCHEMA_VALUES} values in {LONGEST_SCHEMA} "
            "characters."
        )
    if "allOf" not in text:  # Its branches each list only some of the properties.
        schema = schemas.rewritten(schema, _closed)
    if not (lost := _fault(schema, True)):
        return schema
    kept = schema if strict else schemas.rewritten(schema, _loosened)
    if fault := _fault(kept, strict):
        raise RequestError(f"{owner} cannot be used{_field_at_fault(kept, strict)}: {fault}")
    warn(f"{owner} is not enforced in full{_field_at_fault(schema, True)}: {lost}")
    return kept


def _closed(schema: Json) -> Json:
    """As in llama.cpp, an object that lists its properties has no others unless it says so."""
    listed = schemas.properties(schema)
    complete = listed and set(schemas.required(schema)) <= set(listed)
    if complete and not any(key in schema for key in _COMBINERS):
        return {"additionalProperties": False} | schema
    return schema


def _loosened(schema: Json) -> Json:
    hard = [key for key in _LIMITS if key in schema and _fault({key: schema[key]}, False)]
    return {key: value for key, value in schema.items() if key not in hard}


def _field_at_fault(root: Json, strict: bool) -> str:
    names, pending = [], list(schemas.children(root))
    for _ in range(_MOST_CHECKS):
        if not pending:
            break
        name, part = pending.pop(0)
        if _fault(schemas.standalone(part, root), strict):
            names.append(name)
            pending = list(schemas.children(part))
    return f", at {field!r}" if (field := ".".join(filter(None, names))) else ""


def _fault(schema: Json, strict: bool) -> str:
    message = llguidance.LLMatcher.validate_grammar(f"start: {json_rule(schema, strict)}")
    return message and one_line(message)


def json_rule(schema: Json, strict: bool) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | {"lenient": not strict}})
