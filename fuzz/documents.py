"""Mutations that keep JSON well formed, so that they reach the code behind the parser."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

RawMutator = Callable[[bytes], bytes]  # libFuzzer's own.

ODD_VALUES: tuple[object, ...] = (
    None, True, False, 0, 1, -1, 2, 3, 7, 32, 64, 255, 1025, 2**31 - 1, 2**31, 2**32, 2**63 - 1,
    2**64, 10**400, 0.5, -0.5, 1.0, 1e30, 1e308, 1e-320, float("nan"), float("inf"),
    "", " ", "a", "0", "\0\n\"\\", "\ud800", "é🐝", "x" * 300, "#", "../a",
    [], [None], [[]], [{}], [0], [1, 1], [-1], [2**63 - 1], [2**70], [0.5], [True], ["a"], ["a", 1],
    [[1], [1, 2]], {}, {"a": {}}, {"": ""},
)  # fmt: skip


def encode(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def decode(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def mutator(
    words: Sequence[str] = (), raw_share: float = 0.0
) -> Callable[[bytes, Random, RawMutator], bytes]:
    """`words` are keys and values that the reader knows and the seeds may lack."""

    def mutate(data: bytes, random: Random, raw: RawMutator) -> bytes:
        document = decode(data)
        if not isinstance(document, dict) or not document or random.random() < raw_share:
            return raw(data)
        holder, key = _place(document, random)
        other, other_key = _place(document, random)
        donors = [random.choice(ODD_VALUES), other[other_key], random.choice([*words, 0])]
        donor = copy.deepcopy(random.choices(donors, [3, 1, 1])[0])
        match random.randrange(6):
            case 0:
                del holder[key]
            case 1 | 2 if isinstance(holder, dict):
                holder[random.choice([*words, str(other_key)])] = donor
            case 1:
                holder.insert(key, donor)
            case 3:
                holder[key] = _nearby(holder[key], random, raw)
            case _:
                holder[key] = donor
        return encode(document)

    return mutate


def _place(document: Any, random: Random) -> tuple[Any, Any]:
    """A container and a key in it, by a walk from the top: a long list gets no more than a key."""
    while True:
        key = random.choice(list(document) if isinstance(document, dict) else range(len(document)))
        inner = document[key]
        if not (isinstance(inner, dict | list) and inner) or random.random() < 0.15:
            return document, key
        document = inner


def _nearby(value: Any, random: Random, raw: RawMutator) -> Any:
    if isinstance(value, str):
        return raw(value.encode(errors="replace")).decode(errors="replace")
    if isinstance(value, int):
        return random.choice([value + 1, value - 1, value * 2, value // 2, -value])
    return random.choice([[value], {"a": value}, json.dumps(value)])
