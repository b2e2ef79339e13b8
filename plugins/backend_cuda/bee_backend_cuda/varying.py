"""Values that depend on the shape of a batch, so that a graph is lowered once for all batches.

    grid = varying(blocks, SHAPE.part("rows"), 32)
    Resolved(shape)[grid]

Equal expressions are one object, so all the layers of a model share one evaluation.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import attrs


@attrs.frozen(eq=False)
class Varying:
    function: Callable[..., Any] | None
    arguments: tuple[Hashable, ...] = ()

    def part(self, name: str) -> Varying:
        return varying(getattr, self, name)

    def item(self, index: int) -> Varying:
        return varying(operator.getitem, self, index)

    def __add__(self, other: Size) -> Varying:
        return varying(operator.add, self, other)

    def __mul__(self, other: Size) -> Varying:
        return varying(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__


Size = int | Varying
SHAPE = Varying(None)

_known: weakref.WeakValueDictionary[Hashable, Varying] = weakref.WeakValueDictionary()


def varying(function: Callable[..., Any], *arguments: Hashable) -> Varying:
    """`function(*arguments)`, to be called once the arguments that vary are known."""
    return _known.setdefault((function, arguments), Varying(function, arguments))


class Resolved(dict[Varying, Any]):
    """The value of every expression for one shape, each worked out when it is first asked for."""

    def __init__(self, shape: object = None) -> None:
        super().__init__({SHAPE: shape})

    def __missing__(self, expression: Varying) -> Any:
        assert expression.function is not None
        self[expression] = value = expression.function(*map(self.of, expression.arguments))
        return value

    def of(self, value: Any) -> Any:
        return self[value] if isinstance(value, Varying) else value
