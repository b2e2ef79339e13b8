"""Structured logs that go through the standard `logging` tree, and so are silent when embedded."""

import logging

import structlog

logging.getLogger("bee").addHandler(logging.NullHandler())


def get_logger(name: str) -> structlog.stdlib.BoundLogger:
    """A logger under `bee`. It leaves the host program's structlog configuration alone."""
    logger: structlog.stdlib.BoundLogger = structlog.wrap_logger(
        logging.getLogger(f"bee.{name}"),
        processors=[structlog.stdlib.filter_by_level, _render],
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    return logger


def _render(logger: object, method: str, event: structlog.typing.EventDict) -> str:
    fields = structlog.processors.format_exc_info(logger, method, event)
    message, trace = fields.pop("event"), fields.pop("exception", None)
    line = " ".join([str(message), *(f"{key}={value}" for key, value in fields.items())])
    return f"{line}\n{trace}" if trace else line
