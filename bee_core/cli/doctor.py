"""`bee doctor`: run the conformance suites on this machine's hardware."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import attrs

from ..contracts.commands import Command
from ..contracts.errors import ConfigError
from ..contracts.options import Option, Settings, switch, text
from ..plugins import negotiation
from . import terminal

if TYPE_CHECKING:
    from ..testing.conformance import Check, Outcome

_STATUSES = ("passed", "failed", "skipped")


def _run(settings: Settings) -> int:
    from ..testing import conformance
    from ..testing.driver import installed

    if settings["report"] and settings["json"]:
        raise ConfigError("--report prints a page of Markdown. Leave out --json, or --report.")
    registry = installed()
    backend = negotiation.choose_backend(registry, settings)
    negotiation.require_available(backend, settings)
    stated = {name: settings[name] for name in settings.stated if name in registry.options}
    checks = conformance.backend_checks(backend, **stated)
    for codec in registry.codecs:
        checks += conformance.codec_checks(codec, backends=())
    patterns = [part for given in settings["only"] for part in given.split(",") if part]
    checks = conformance.select(checks, *patterns)
    if not checks:
        raise ConfigError(f"No check matches --only {','.join(patterns)}. --list shows them all.")
    if settings["list"]:
        names = [check.name for check in checks]
        if settings["json"]:
            terminal.print_json(names)
        else:
            print(*names, sep="\n")
        return 0

    device = backend.open(settings)
    description = device.description
    device.close()
    print(f"Checking {backend.name}: {description}", file=sys.stderr, flush=True)
    # A plugin that cannot load is a fault too, or its checks would be missing unnoticed.
    outcomes = [
        conformance.Outcome(f"plugins/{plugin.name}/load", "failed", 0.0, plugin.fault)
        for plugin in registry.plugins
        if plugin.fault
    ]
    if settings["report"]:
        from . import doctor_report

        with contextlib.redirect_stdout(sys.stderr):  # Only the page goes to a redirected stdout.
            outcomes += _run_as_table(checks)
        print("Timing the kernels.", file=sys.stderr, flush=True)
        print(doctor_report.page(backend, settings, description, outcomes), end="")
    elif settings["json"]:
        outcomes += [check.outcome() for check in checks]
        report = {"backend": backend.name, "device": description, **_counts(outcomes)}
        terminal.print_json(report | {"checks": [attrs.asdict(each) for each in outcomes]})
    else:
        outcomes += _run_as_table(checks)
        _print_summary(outcomes)
    return 1 if _counts(outcomes)["failed"] else 0


def _counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    counted = Counter[str](outcome.status for outcome in outcomes)
    return {status: counted[status] for status in _STATUSES}


def _run_as_table(checks: Sequence[Check]) -> list[Outcome]:
    """A group's name is printed before it runs, so a kernel that crashes has been named."""

    def group(check: Check) -> str:
        return check.name.rpartition("/")[0]

    width = max(len(group(check)) for check in checks) + 2
    print("checks".ljust(width), *(f"{title:>7}" for title in (*_STATUSES, "seconds")))
    outcomes = []
    for name, members in groupby(checks, group):
        print(name.ljust(width), end=" ", flush=True)
        done = [check.outcome() for check in members]
        seconds = sum(outcome.seconds for outcome in done)
        print(*(f"{count or '-':>7}" for count in _counts(done).values()), f"{seconds:7.1f}")
        outcomes += done
    return outcomes


def _print_summary(outcomes: Sequence[Outcome]) -> None:
    print()
    for status in ("skipped", "failed"):
        for outcome in outcomes:
            if outcome.status == status:
                print(f"{status.upper()} {outcome.name}: {outcome.detail}")
    print(", ".join(f"{count} {status}" for status, count in _counts(outcomes).items()))


COMMAND = Command(
    name="doctor",
    summary="Check every kernel against its reference, on this hardware",
    run=_run,
    options=(
        Option(
            ("--only",),
            text,
            (),
            "run the checks whose names contain one of these, such as weights,q4_0/",
            repeatable=True,
        ),
        Option(("--list",), switch, False, "name the checks without running them"),
        Option(("--report",), switch, False, "also time the kernels; print a page to send back"),
        terminal.JSON,
    ),
    loads_engine=True,
)
