"""Structured logs that go through the standard `logging` tree, and so are silent when embedded."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, MutableMapping
from typing import Any

logging.getLogger("bee").addHandler(logging.NullHandler())


class Logger:
    """A structlog logger under `bee`, which leaves the host program's configuration alone.

    structlog takes longer to import than NumPy, so that waits for a line with fields to render.
    """

    def __init__(self, name: str) -> None:
        self._target = logging.getLogger(f"bee.{name}")
        self.debug = self._at(logging.DEBUG)
        self.info = self._at(logging.INFO)
        self.warning = self._at(logging.WARNING)
        self.error = self._at(logging.ERROR)
        self.exception = functools.partial(self.error, exc_info=True)

    def _at(self, level: int) -> Callable[..., None]:
        def log(event: str, **fields: Any) -> None:
            if not fields:
                self._target.log(level, "%s", event)
            elif self._target.isEnabledFor(level):
                self._structured.log(level, event, **fields)

        return log

    @functools.cached_property
    def _structured(self) -> Any:
        import structlog

        return structlog.wrap_logger(
            self._target,
            processors=[structlog.processors.format_exc_info, _render],
            wrapper_class=structlog.stdlib.BoundLogger,
        )


def get_logger(name: str) -> Logger:
    return Logger(name)


def _render(logger: object, method: str, fields: MutableMapping[str, Any]) -> str:
    message, trace = fields.pop("event"), fields.pop("exception", None)
    line = " ".join([str(message), *(f"{key}={value}" for key, value in fields.items())])
    return f"{line}\n{trace}" if trace else line
