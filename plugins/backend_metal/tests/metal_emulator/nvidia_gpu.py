"""A `Gpu` that runs the kernels' own text on an NVIDIA card.

A card shares no memory with the host, and reading the host's over PCIe would be too slow for a
real model. So each buffer has a copy on either side, which is updated when that side uses it.
"""

import functools
import mmap

import numpy as np
from bee_backend_metal.gpu import ALIGNMENT, SPARE_BYTES, Buffer, groups

from bee_core.contracts.errors import DeviceError

from . import compiler
from .cuda_driver import card
from .gpu import Signature

LEAST_CAPABILITY = 80  # The PTX is for sm_80.


@functools.cache
def missing():
    """Why the kernels cannot run on a card here, or an empty string."""
    try:
        capability = card().capability
    except DeviceError as fault:
        return f"needs an NVIDIA card: {fault}"
    if capability < LEAST_CAPABILITY:
        return f"needs an NVIDIA card of compute capability 8.0 or later, not {card().name}"
    return compiler.missing_for_nvidia()


class Mirror:
    """An array and its copy on the card: an allocation of its own, so memcheck sees an overrun."""

    def __init__(self, host, *, is_zero=False):
        self._host = host
        self.address = card().allocate(max(groups(host.nbytes, ALIGNMENT), 1) * ALIGNMENT)
        self._newer = None if is_zero else "host"

    def __getitem__(self, index):
        """`Buffer.array` comes through here. Its caller may write to the view."""
        self.update_host()
        self._newer = "host"
        return self._host[index]

    def update_host(self):
        if self._newer == "card" and self._host.nbytes:
            card().download(self._host, self.address)
            self._newer = None

    def update_card(self, *, will_write):
        assert self.address, "a buffer was freed while in use"
        if self._newer == "host" and self._host.nbytes:
            card().upload(self.address, self._host)
            self._newer = None
        if will_write:
            self._newer = "card"

    def free(self):
        card().free(self.address)
        self.address = None


@functools.cache
def _constant(data):
    """Bytes on the card, for as long as the process lives."""
    return Mirror(np.frombuffer(data, np.uint8))


class NvidiaKernel(Signature):
    def __init__(self, text, name):
        super().__init__(text, name)
        self._function = card().load_function(compiler.cubin(text, card().capability), name)
        self._writes = ["const" not in each.type for each in self.parameters]

    def bind(self, arguments, bindings, grid, threads):
        """A function that starts the dispatch. A binding is a mirror and an offset in it."""
        bindings = [(_constant(arguments), 0), *bindings]
        addresses = [mirror.address + offset for mirror, offset in bindings]
        self.check_binding(arguments, addresses[1:], grid)

        def start():
            for (mirror, _), writes in zip(bindings, self._writes, strict=True):
                mirror.update_card(will_write=writes)
            card().launch(self._function, grid, threads, addresses)

        return start


@functools.cache
def _kernel(library, name):
    return NvidiaKernel(library.text(), name)


class NvidiaGpu:
    page_bytes = mmap.PAGESIZE

    def __init__(self):
        self.name = self.identity = f"emulated on {card().name}"
        self._spare = Buffer(SPARE_BYTES, handle=_constant(bytes(SPARE_BYTES)))

    def allocate(self, buffers):
        for buffer in buffers:
            buffer.handle = buffer.memory = Mirror(np.zeros(buffer.nbytes, np.uint8), is_zero=True)

    def wrap(self, buffer, memory):
        buffer.handle = buffer.memory = Mirror(memory)

    def free(self, buffers):
        self.wait()
        for buffer in buffers:
            if buffer.handle:
                buffer.handle.free()
                buffer.handle = buffer.memory = None

    def prepare(self, launch):
        kernel = _kernel(launch.library, launch.kernel)
        kernel.check(launch)
        bindings = launch.bindings(self._spare)
        return kernel.bind(launch.packed_arguments(), bindings, launch.grid, launch.threads)

    def run(self, dispatches, *, slow=False):
        for start in dispatches:
            start()

    def wait(self):
        card().synchronize()

    def close(self):
        self.wait()
