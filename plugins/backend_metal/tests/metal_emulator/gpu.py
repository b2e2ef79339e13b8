"""A `Gpu` that runs the kernels' own text on this CPU, between guard pages."""

import ctypes
import functools
import mmap
from collections import Counter

import numpy as np
from bee_backend_metal.gpu import ALIGNMENT, Buffer, groups

from bee_core.contracts.errors import DeviceError

from . import compiler

MOST_INLINE_BYTES = 4096
GUARD_BYTES = 1 << 20
_libc = ctypes.CDLL(None)


def guarded(nbytes):
    """Zeroed memory that ends at a guard, and begins within a page of one."""
    nbytes = groups(nbytes, ALIGNMENT) * ALIGNMENT
    inner = groups(nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
    for start in (0, GUARD_BYTES + inner):
        guard = ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(GUARD_BYTES)
        assert _libc.mprotect(*guard, 0) == 0
    return whole[GUARD_BYTES + inner - nbytes : GUARD_BYTES + inner]


class Signature:
    """What a kernel takes, by its source."""

    def __init__(self, text, name):
        self.name = name
        self.parameters = [
            each for each in compiler.signatures(text)[name] if each.index is not None
        ]
        self.fields = compiler.fields(text, self.parameters[0].type.split()[1].rstrip("&"))
        kinds = [each.type.split()[-1].rstrip("*") for each in self.parameters[1:]]
        self.struct_bytes = [compiler.struct_bytes(text, kind) for kind in kinds]

    def check_binding(self, arguments, addresses, grid):
        assert len(arguments) == 4 * len(self.fields) <= MOST_INLINE_BYTES
        assert len(addresses) == len(self.parameters) - 1 and all(grid)
        assert all(address % ALIGNMENT == 0 for address in addresses)

    def check(self, launch):
        """What Metal would never notice: host and kernel agree on names, types and order."""
        assert list(launch.buffers) == [each.name for each in self.parameters[1:]], self.name
        assert list(launch.arguments) == [name for _, name in self.fields], self.name
        for kind, name in self.fields:
            assert (kind == "float") == isinstance(launch.arguments[name], float), name
        # Metal forbids a buffer that a kernel writes to be bound twice.
        given = list(launch.buffers.values())
        for parameter, buffer in zip(self.parameters[1:], given, strict=True):
            assert "const" in parameter.type or (buffer and given.count(buffer) == 1), parameter


class Kernel(Signature):
    def __init__(self, text, name):
        super().__init__(text, name)
        self._entry = compiler.compile_library(text)[f"emu_{name}"]

    def bind(self, arguments, addresses, grid, threads):
        """A function that runs the dispatch."""
        self.check_binding(arguments, addresses, grid)
        inline = ctypes.create_string_buffer(arguments)
        buffers = (ctypes.c_void_p * len(self.parameters))(ctypes.addressof(inline), *addresses)
        sizes = (ctypes.c_uint32 * 4)(*grid, threads)

        def run(backwards=False, keep=inline):
            if fault := compiler.threads().emu_dispatch(self._entry, buffers, sizes, backwards):
                raise DeviceError(f"In the kernel {self.name}: {fault.decode()}.")

        return run


@functools.cache
def _kernel(library, name, edit):
    return Kernel(edit(library.text()) if edit else library.text(), name)


class EmulatedGpu:
    """Dispatches run at the next wait, so that a host that reads or writes too early is caught.

    `edit` changes each library's text, to plant a fault.
    """

    name = identity = "the emulator"
    page_bytes = mmap.PAGESIZE

    def __init__(self, edit=None):
        self.wired = set()
        self.dispatched = Counter()  # By library and kernel.
        self._edit = edit
        self._pending = []
        self._spare = Buffer(0)
        self.allocate([self._spare])

    def allocate(self, buffers):
        for buffer in buffers:
            self.wrap(buffer, guarded(buffer.nbytes))

    def wrap(self, buffer, memory):
        # NumPy gives an empty slice its parent's address, which here is a guard too.
        buffer.handle, buffer.memory = memory.ctypes.data, memory
        self.wired.add(buffer)

    def free(self, buffers):
        self.wait()
        for buffer in buffers:
            buffer.handle = buffer.memory = None
            self.wired.discard(buffer)

    def prepare(self, launch):
        kernel = _kernel(launch.library, launch.kernel, self._edit)
        kernel.check(launch)
        addresses = [handle + offset for handle, offset in launch.bindings(self._spare)]
        run = kernel.bind(launch.packed_arguments(), addresses, launch.grid, launch.threads)
        return (launch.library, launch.kernel), run

    def run(self, dispatches, *, slow=False):
        self._pending += dispatches

    def wait(self):
        pending, self._pending = self._pending, []
        for name, run in pending:
            self.dispatched[name] += 1
            run(backwards=self.dispatched[name] % 2 == 0)

    def close(self):
        self.free([self._spare])
