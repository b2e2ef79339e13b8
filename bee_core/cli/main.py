"""The entry point. It imports the rest late, so that Ctrl-C meanwhile prints no traceback."""

import signal
import sys
from collections.abc import Sequence


def main(words: Sequence[str] | None = None) -> int:
    """Without `words`, the process is Bee's own, and so are its signals."""
    usual = signal.getsignal(signal.SIGINT)
    # An exception would not do: an extension that is interrupted reports a broken install.
    guarded = words is None and usual is signal.default_int_handler
    if guarded:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from . import _bus_error, program

    if guarded:
        signal.signal(signal.SIGINT, usual)
    if words is None:
        _bus_error.explain_bus_errors()
    return program.run(sys.argv[1:] if words is None else words)
