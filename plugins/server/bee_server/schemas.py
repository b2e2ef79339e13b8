"""Looking into JSON schemas that clients wrote, and so may hold anything."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .fields import Json

_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_LISTED = (*_UNIONS, "prefixItems")
_SINGLE = ("items", "additionalProperties")
_MOST_STEPS = 64  # References may go round in a circle.


def properties(schema: Json) -> Json:
    return _object(schema.get("properties"))


def parameter(schema: Json, name: str) -> Json:
    """A property's schema, able to stand alone."""
    return standalone(_object(properties(schema).get(name)), schema)


def standalone(part: Json, root: Json) -> Json:
    """References may point anywhere in the root, so a part that has any takes the root along."""

    def moved(schema: Json) -> Json:
        target = schema.get("$ref")
        local = isinstance(target, str) and target.partition("/")[0] == "#"
        return schema | {"$ref": f"#/$defs/root{schema['$ref'][1:]}"} if local else schema

    copy: Json = rewritten(part, moved)
    if copy == part:
        return part
    plain = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return copy | {"$defs": {"root": rewritten(plain, moved)}}


def takes_text(schema: Json) -> bool:
    """Whether every value that the schema allows, null aside, is a string."""
    kinds: set[str] = set()
    for each in alternatives(schema):
        if values := _choices(each):
            kinds.update({str: "string", type(None): "null"}.get(type(v), "") for v in values)
        else:
            kinds.update(map(str, _array(each.get("type")) or [each.get("type")]))
    return kinds - {"null"} == {"string"}


def words(schema: Json) -> list[str]:
    """The strings that the schema allows, if it lists them."""
    listed = [_choices(each) for each in alternatives(schema) if each.get("type") != "null"]
    return [word for each in listed for word in each if isinstance(word, str)] * all(listed)


def alternatives(schema: Json) -> list[Json]:
    """The plain schemas behind its references and unions."""
    plain, pending = [], [schema]
    for _ in range(_MOST_STEPS):
        node = pending.pop()
        if "type" in node or _choices(node):
            plain.append(node)
        elif isinstance(target := node.get("$ref"), str):
            steps = target.split("/")[1:]
            pending.append(functools.reduce(lambda at, name: _object(at.get(name)), steps, schema))
        elif branches := [each for key in _UNIONS for each in _array(node.get(key))]:
            pending += map(_object, branches)
        else:
            plain.append(node)
        if not pending:
            return plain
    return [{}]


def _choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _array(schema.get("enum"))


def children(schema: Json) -> Iterator[tuple[str, Json]]:
    """The schemas just inside this one, each with the name of its field, if it has one."""
    for key in _NAMED:
        yield from ((name, _object(each)) for name, each in _object(schema.get(key)).items())
    for key in _LISTED:
        yield from (("", _object(each)) for each in _array(schema.get(key)))
    yield from (("", _object(schema[key])) for key in _SINGLE if key in schema)


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy in which `change` has been applied to every schema."""
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: rewritten(each, change) for name, each in value.items()}
        elif key in _LISTED and isinstance(value, list):
            copy[key] = [rewritten(each, change) for each in value]
        elif key in _SINGLE:
            copy[key] = rewritten(value, change)
    return change(copy)


def size(value: object) -> int:
    """How many JSON values it is made of."""
    return 1 + sum(map(size, value.values() if isinstance(value, dict) else _array(value)))


def required(schema: Json) -> list[str]:
    return [name for name in _array(schema.get("required")) if isinstance(name, str)]


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _array(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
