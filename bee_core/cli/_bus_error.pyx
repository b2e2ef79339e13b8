"""Last words for a process whose mapped file shrinks under a running kernel.

The thread that faults is in native code and cannot go on, so no Python handler would ever run.
"""

from libc.signal cimport SIGBUS, signal
from libc.string cimport strlen
from posix.unistd cimport _exit, write

cdef const char *MESSAGE = (
    b"error: A mapped file vanished from under Bee (SIGBUS): the model was overwritten, or its "
    b"disk went away. Start again. To replace a model in use, `mv` the new one over it.\n"
)


cdef void _explain(int number) noexcept nogil:
    write(2, MESSAGE, strlen(MESSAGE))
    _exit(2)


def explain_bus_errors():
    signal(SIGBUS, _explain)
