"""What one rendering of a chat template may cost, and what each risky operation would cost.

Python cannot interrupt a built-in, so an operation that can make far more than it is given is
priced before it runs. Any other is measured afterwards.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from typing import Any

# Both limits grow with the conversation, so that only the template can be at fault.
BASE_SECONDS = 1.0
SECONDS_PER_INPUT_CHARACTER = 2e-6
BASE_SIZE = 1 << 20
SIZE_PER_INPUT_CHARACTER = 8

_TURNOVER = 256  # All the values ever made may add up to this many times the limit on one.
_ITEM_SIZE = 4
_MAX_INTEGER_BITS = 4096
_SEQUENCES = (str, bytes, list, tuple)
_FORMAT_FIELD = re.compile(r"%(?:\([^)]{0,99}\))?[-+ #.*\d]*|\{[^}]*")


class LimitError(Exception):
    """A template went over a limit. The message completes "The template ..."."""


class Budget:
    def __init__(self, inputs: Any) -> None:
        self._input_sizes: dict[int, int] = {}
        self._limit = self._deadline = float("inf")
        size = self.size(inputs, remember=True)
        self._limit = BASE_SIZE + SIZE_PER_INPUT_CHARACTER * size
        self._turnover = self._limit * _TURNOVER
        # The thread's own time: a busy machine must not make a sound template fail.
        self._deadline = time.thread_time() + BASE_SECONDS + SECONDS_PER_INPUT_CHARACTER * size

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise LimitError("takes too long")

    def allow(self, size: float) -> None:
        if size > self._limit:
            raise LimitError("makes too much text")

    def paced(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.tick()
            yield item

    def charge(self, value: Any) -> Any:
        """Account for a value that the template has just made, and pass it on."""
        self.tick()
        self.allow(self.size(value))
        if isinstance(value, _SEQUENCES):
            self._turnover -= len(value)
            if self._turnover < 0:
                raise LimitError("uses too much memory")
        return value

    def size(self, value: Any, *, remember: bool = False) -> int:
        """About how long `value` is when written out. A part counts each time that it appears."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            _allow_integer(0 if remember else value.bit_length())
            return value.bit_length() // 3
        if isinstance(value, range):
            return len(value) * self.size(max(abs(value.start), abs(value.stop)))
        if not isinstance(value, list | tuple | dict | set | MappingView):
            return 0
        if (total := self._input_sizes.get(id(value))) is not None:
            return total
        total = 0
        parts: Any = [*value, *value.values()] if isinstance(value, dict) else value
        for part in parts:
            total += _ITEM_SIZE + self.size(part, remember=remember)
            self.allow(total)
        if remember:  # Inputs outlive the rendering, so their ids stay theirs.
            self._input_sizes[id(value)] = total
        return total

    def allow_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _allow_integer(left.bit_length() * right)
        elif operator == "%" and isinstance(left, str):
            self.allow(_formatted(self, left, right))
        elif operator == "*":
            for sequence, times in ((left, right), (right, left)):
                if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
                    self.allow(self.size(sequence) * times)

    def allow_call(self, name: str, subject: Any, /, *args: Any, **kwargs: Any) -> None:
        """Price the filter or string method `name`, if it is a risky one."""
        if price := _PRICES.get(name):
            self.allow(price(self, subject, *args, **kwargs))


def _allow_integer(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise LimitError("makes too large a number")


def _padded(budget: Budget, text: Any, width: Any = 0, *_: Any, **__: Any) -> int:
    return width if isinstance(width, int) else len(str(width))


def _indented(budget: Budget, text: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    return (len(str(text).splitlines()) + 1) * _padded(budget, text, width)


def _replaced(budget: Budget, text: Any, old: Any, new: Any, *_: Any, **__: Any) -> int:
    return str(text).count(str(old)) * len(str(new))


def _joined(budget: Budget, items: list[Any], d: Any = "", *_: Any, **__: Any) -> int:
    return len(items) * len(str(d))


def _formatted(budget: Budget, text: Any, /, *args: Any, **kwargs: Any) -> float:
    total, arguments = 0.0, budget.size((args, kwargs))
    for field in _FORMAT_FIELD.findall(str(text)):
        if "*" in field or "{" in field.partition(":")[2]:
            raise LimitError("formats with a computed width")
        total += arguments + sum(map(float, re.findall(r"\d+", field)))
    return total


def _searched(budget: Budget, text: Any, /, *args: Any, **kwargs: Any) -> int:
    """These searches take time in proportion to both lengths."""
    return len(str(text)) * budget.size((args, kwargs)) // 1024


def _summed(budget: Budget, items: list[Any], attribute: Any = None, start: Any = 0) -> int:
    return len(items) * budget.size(items) // 1024 if isinstance(start, _SEQUENCES) else 0


def _rounded(budget: Budget, number: Any, precision: int = 0, *_: Any, **__: Any) -> int:
    _allow_integer(4 * abs(precision))
    return 0


_PRICES: Mapping[str, Callable[..., float]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    **dict.fromkeys(("trim", "strip", "lstrip", "rstrip"), _searched),
    **dict.fromkeys(("rfind", "rindex", "rsplit", "rpartition"), _searched),
    "indent": _indented,
    "replace": _replaced,
    "join": _joined,
    "format": _formatted,
    "sum": _summed,
    "round": _rounded,
}
