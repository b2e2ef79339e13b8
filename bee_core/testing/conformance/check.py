"""A check is a named function that raises when it finds a fault."""

from __future__ import annotations

import contextlib
import fnmatch
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import attrs

from ...contracts.errors import ConfigError


class NotApplicableError(Exception):
    """The subject does not offer what a check is about."""


@attrs.frozen
class Outcome:
    name: str
    status: Literal["passed", "failed", "skipped"]
    seconds: float
    detail: str = ""


@attrs.frozen
class Check:
    name: str  # Subject, group and case, as in "cpu/weights/Q4_K".
    run: Callable[[], None]

    def outcome(self) -> Outcome:
        status: Literal["passed", "failed", "skipped"]
        began, status, detail = time.perf_counter(), "passed", ""
        try:
            self.run()
        except NotApplicableError as reason:
            status, detail = "skipped", str(reason)
        except AssertionError as fault:
            status, detail = "failed", str(fault)
        except Exception as fault:  # A faulty kernel may raise anything; the other checks go on.
            status, detail = "failed", f"{type(fault).__name__}: {fault}"
        return Outcome(self.name, status, time.perf_counter() - began, detail)


def select(checks: Iterable[Check], *patterns: str) -> list[Check]:
    """The checks whose names contain one of the patterns, in which * stands for anything."""
    return [
        check
        for check in checks
        if not patterns or any(fnmatch.fnmatchcase(check.name, f"*{part}*") for part in patterns)
    ]


def as_test(
    checks: Iterable[Check], *, may_skip: Sequence[str] = ("*",)
) -> Callable[[Check], None]:
    """One pytest test for each check: `test_mine = as_test(codec_checks("mine"))`.

    A check that no pattern in `may_skip` selects fails instead of skipping, so a new refusal shows.
    """
    import pytest  # Late: `bee doctor` runs without it.

    @pytest.mark.parametrize("check", list(checks), ids=lambda check: check.name)
    def test(check: Check) -> None:
        try:
            check.run()
        except NotApplicableError as reason:
            if not may_skip or not select([check], *may_skip):
                pytest.fail(f"{check.name} may not be skipped: {reason}")
            pytest.skip(str(reason))

    return test


@contextlib.contextmanager
def may_refuse() -> Iterator[None]:
    """An unusual shape must either work or be refused by name."""
    try:
        yield
    except ConfigError as refusal:
        raise NotApplicableError(f"refused: {refusal}") from None
