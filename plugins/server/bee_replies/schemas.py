"""Looking into JSON schemas that clients wrote, and so may hold anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from bee_core.contracts.replies import Json

KINDS: dict[str, type] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": object,
}
_NOTES = ("title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_MOST_STEPS = 256  # References may go round in a circle.


def properties(schema: Json) -> Json:
    return _object(schema.get("properties"))


def parameter(schema: Json, name: str) -> list[Json]:
    """The plain schemas that an object's property may follow."""
    found = [properties(each).get(name) for each in alternatives(schema, schema)]
    listed = [each for each in found if each is not None] or [schema.get("additionalProperties")]
    return [plain for each in listed for plain in alternatives(_object(each), schema)]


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


def kind_of(value: object) -> str:
    return next(name for name, kind in KINDS.items() if isinstance(value, kind))


def kinds(*plain: Json) -> list[str]:
    """The types that any of these plain schemas allows."""
    allowed: list[object] = []
    for schema in plain:
        stated = _array(schema.get("type")) or [schema.get("type", "")]
        allowed += [*map(kind_of, choices(schema))] or (stated if any(stated) else KINDS)
    return [kind for kind in KINDS if kind in allowed]


def words(*plain: Json) -> list[str]:
    """The strings that they list."""
    return [word for schema in plain for word in choices(schema) if isinstance(word, str)]


def alternatives(schema: Json, root: Json) -> list[Json]:
    """The plain schemas behind its references and unions."""
    plain, pending = [], [schema]
    for _ in range(_MOST_STEPS):
        node = merged(pending.pop(), root) or {}
        if others := branches(node):
            pending += others
        else:
            plain.append(node)
        if not pending:
            return plain
    return [{}]


def branches(schema: Json) -> list[Json]:
    """The sides of a union, each with the keywords that stand beside the union."""
    key = "anyOf" if "anyOf" in schema else "oneOf"
    rest = {name: value for name, value in schema.items() if name != key}
    return [{"allOf": [rest, each]} for each in _array(schema.get(key)) if each is not False]


def merged(schema: Json, root: Json) -> Json | None:
    """One schema for a reference or an `allOf`, without its notes. None if its parts clash."""
    whole: Json = {}
    pending = [schema]
    for _ in range(_MOST_STEPS):
        for key, value in pending.pop(0).items():
            if key == "$ref":
                pending.append(_target(str(value), root))
            elif key == "allOf":
                pending += map(_object, _array(value))
            elif key == "required":
                whole[key] = list(dict.fromkeys(required(whole) + required({key: value})))
            elif key == "properties" and not properties(whole).keys() & _object(value):
                whole[key] = properties(whole) | _object(value)
            elif key not in _NOTES and whole.setdefault(key, value) != value:
                return None
        if not pending:
            return whole
    return None


def _target(reference: str, root: Json) -> Json:
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        members = {str(place): item for place, item in enumerate(_array(node))} or node
        node = _object(members).get(step.replace("~1", "/").replace("~0", "~"))
    return _object(node)


def choices(schema: Json) -> list[Any]:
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
