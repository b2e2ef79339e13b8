"""Progress bars on stderr. They stay silent until the program calls `enable`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

_enabled = False


def enable(on: bool = True) -> None:
    """Show bars from now on. The command line calls this; a library should leave it to its host."""
    global _enabled
    _enabled = on


@contextlib.contextmanager
def bar(
    label: str, total: float | None, *, in_bytes: bool = False
) -> Iterator[Callable[[float], None]]:
    """Show a bar while the block runs, and yield a function that advances it by an amount.

    Where stderr is not a terminal, the label is printed once instead.
    """
    if not (_enabled and sys.stderr.isatty()):
        if _enabled:
            print(label, file=sys.stderr, flush=True)
        yield lambda amount: None
        return

    from rich import console, progress  # Late: most runs show no bar.

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as display:
        task = display.add_task(label, total=total)
        yield lambda amount: display.advance(task, amount)
