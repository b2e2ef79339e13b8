"""A `Gpu` on Apple's Metal framework: one queue, serial encoders, and shared, tracked buffers."""

from __future__ import annotations

import ctypes
import mmap
import platform
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bee_core.contracts.arrays import Bytes
from bee_core.contracts.errors import DeviceError

from .gpu import ALIGNMENT, SPARE_BYTES, Buffer, Launch, groups
from .objc import Range, Runtime, Size
from .residency import Residency
from .sources import Library

STORAGE_SHARED = 0
FAMILY_APPLE_7 = 1007  # The M1: the first with SIMD-group matrices.
FAMILY_METAL_3 = 5001
LANGUAGE_3_0 = 3 << 16  # The default would depend on how the Python in use was built.
STATUS_COMPLETED = 4
SIMD_WIDTH = 32
# Dispatches in a command buffer. The GPU starts on the first while the rest are encoded, and
# macOS kills a command buffer that keeps the display waiting, as many of prefill's would.
COMMIT_SIZE, SLOW_COMMIT_SIZE = 32, 4
WATCHDOG_WORDS = ("Interactivity", "Timeout")


class Dispatch(NamedTuple):
    """A launch, as the arguments of the four messages that encode it."""

    pipeline: int
    arguments: bytes
    buffers: tuple[Any, Any, Range]
    grid: Size
    threads: Size


def find_device(runtime: Runtime) -> Any:
    """Over SSH or under launchd there may be no default device, though the GPU is listed."""
    if device := runtime.call("MTLCreateSystemDefaultDevice"):
        return device
    with runtime.owning(runtime.call("MTLCopyAllDevices")) as devices:
        first = devices and runtime.send(devices, "firstObject")
        return first and runtime.send(first, "retain")


class MetalGpu:
    page_bytes = mmap.PAGESIZE

    def __init__(self, runtime: Runtime) -> None:
        self._objc, self._send = runtime, runtime.send
        self._libraries: dict[Library, int] = {}
        self._pipelines: dict[tuple[Library, str], int] = {}
        self._committed: list[int] = []
        self._queue = None
        self._residency: Residency | None = None
        self._spare = Buffer(SPARE_BYTES)
        with runtime.pool():
            self._device = find_device(runtime)
            if not self._device:
                raise DeviceError("Metal finds no GPU.")
            self.name = runtime.text(self._send(self._device, "name"))
            self.identity = f"{self.name} {platform.platform()} {platform.version()}"
            self.working_set = int(self._send(self._device, "recommendedMaxWorkingSetSize"))
            self._longest = int(self._send(self._device, "maxBufferLength"))
            try:
                self._queue = self._send(self._device, "newCommandQueue")
                if not self._queue:
                    raise DeviceError(f"Metal gives no command queue on {self.name}.")
                self._residency = Residency.of(runtime, self._device, self._queue)
                self.allocate([self._spare])
            except DeviceError:
                self.close()
                raise

    def require_apple_silicon(self) -> None:
        families = (FAMILY_APPLE_7, FAMILY_METAL_3)
        if not all(self._send(self._device, "supportsFamily:", family) for family in families):
            raise DeviceError(f"The backend needs an M1 or later and macOS 13, not {self.name}.")

    def allocate(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            length, selector = max(buffer.nbytes, ALIGNMENT), "newBufferWithLength:options:"
            if not self._create(buffer, length, selector, length, STORAGE_SHARED):
                raise DeviceError(
                    f"Metal could not allocate {length >> 20} MiB. Lower --ctx-size, or close "
                    "other programs."
                )
            contents = (ctypes.c_uint8 * length).from_address(self._send(buffer.handle, "contents"))
            # A view may outlive `free`, as a caller's last logits do, and must not dangle.
            weakref.finalize(contents, self._send, self._send(buffer.handle, "retain"), "release")
            buffer.memory = np.frombuffer(memoryview(contents), np.uint8)

    def wrap(self, buffer: Buffer, memory: Bytes) -> None:
        offset = memory.ctypes.data % self.page_bytes
        length = groups(offset + memory.nbytes, self.page_bytes) * self.page_bytes
        arguments = memory.ctypes.data - offset, length, STORAGE_SHARED, None
        if self._create(
            buffer, length, "newBufferWithBytesNoCopy:length:options:deallocator:", *arguments
        ):
            buffer.offset, buffer.memory = offset, memory

    def free(self, buffers: Iterable[Buffer]) -> None:
        self._drain()
        held = [buffer for buffer in buffers if buffer.handle]
        with self._objc.pool():
            if self._residency:
                self._residency.remove(buffer.handle for buffer in held)
            for buffer in held:
                self._send(buffer.handle, "release")
                buffer.handle = buffer.memory = None

    def prepare(self, launch: Launch) -> Dispatch:
        handles, offsets = zip(*launch.bindings(self._spare), strict=True)
        count = len(handles)
        arrays = (ctypes.c_void_p * count)(*handles), (ctypes.c_uint64 * count)(*offsets)
        return Dispatch(
            self._pipeline(launch),
            launch.packed_arguments(),
            (*arrays, Range(1, count)),
            Size(*launch.grid),
            Size(launch.threads, 1, 1),
        )

    def run(self, dispatches: Sequence[Dispatch], *, slow: bool = False) -> None:
        size = SLOW_COMMIT_SIZE if slow else COMMIT_SIZE
        with self._objc.pool():
            if self._residency:
                self._residency.renew()
            for first in range(0, len(dispatches), size):
                self._commit(dispatches[first : first + size])

    def wait(self) -> None:
        fault = self._drain()
        if any(word in fault for word in WATCHDOG_WORDS):
            raise DeviceError(f"macOS stopped a long pass of the GPU: {fault}. Lower -ub.")
        if fault:
            raise DeviceError(f"The GPU failed: {fault}.")

    def close(self) -> None:
        if not self._device:
            return
        self.free([self._spare])
        with self._objc.pool():
            if self._residency:
                self._residency.close()
            compiled = [*self._pipelines.values(), *self._libraries.values()]
            for instance in filter(None, [*compiled, self._queue, self._device]):
                self._send(instance, "release")
        self._device = self._queue = self._residency = None

    def compile(self, library: Library) -> int:
        if library not in self._libraries:
            objc, error = self._objc, ctypes.c_void_p()
            with (
                objc.pool(),
                objc.owning(self._send(objc.find_class("MTLCompileOptions"), "new")) as options,
            ):
                self._send(options, "setFastMathEnabled:", False)
                self._send(options, "setLanguageVersion:", LANGUAGE_3_0)
                arguments = objc.string(library.text()), options, ctypes.byref(error)
                made = self._send(self._device, "newLibraryWithSource:options:error:", *arguments)
                if not made:
                    reason = objc.describe(error.value)
                    raise DeviceError(f"Metal could not compile {library}: {reason}.")
            self._libraries[library] = made
        return self._libraries[library]

    def _pipeline(self, launch: Launch) -> int:
        key = launch.library, launch.kernel
        if key in self._pipelines:
            return self._pipelines[key]
        objc, error, library = self._objc, ctypes.c_void_p(), self.compile(launch.library)
        name = f"The Metal kernel {launch.kernel} of {launch.library}"
        with (
            objc.pool(),
            objc.owning(
                self._send(library, "newFunctionWithName:", objc.string(launch.kernel))
            ) as function,
        ):
            selector = "newComputePipelineStateWithFunction:error:"
            made = function and self._send(self._device, selector, function, ctypes.byref(error))
            if not made:
                raise DeviceError(f"{name} could not be built: {objc.describe(error.value)}.")
            width = self._send(made, "threadExecutionWidth")
            most = self._send(made, "maxTotalThreadsPerThreadgroup")
            if width != SIMD_WIDTH or most < launch.threads:
                self._send(made, "release")
                raise DeviceError(
                    f"{name} needs {launch.threads} threads in SIMD groups of {SIMD_WIDTH}, and "
                    f"{self.name} allows {most} in groups of {width}."
                )
        self._pipelines[key] = made
        return int(made)

    def _create(self, buffer: Buffer, length: int, selector: str, *arguments: Any) -> bool:
        with self._objc.pool():
            if length <= self._longest:
                buffer.handle = self._send(self._device, selector, *arguments)
            if buffer.handle and self._residency:
                self._residency.add(buffer.handle)
        return bool(buffer.handle)

    def _commit(self, dispatches: Sequence[Dispatch]) -> None:
        send = self._send
        commands = self._queue and send(self._queue, "commandBuffer")
        encoder = commands and send(commands, "computeCommandEncoder")
        if not commands or not encoder:
            raise DeviceError(f"Metal gives no command buffer on {self.name}.")
        try:
            for pipeline, arguments, buffers, grid, threads in dispatches:
                send(encoder, "setComputePipelineState:", pipeline)
                send(encoder, "setBytes:length:atIndex:", arguments, len(arguments), 0)
                send(encoder, "setBuffers:offsets:withRange:", *buffers)
                send(encoder, "dispatchThreadgroups:threadsPerThreadgroup:", grid, threads)
        finally:  # Metal aborts if an open encoder is freed, as after a Ctrl-C.
            send(encoder, "endEncoding")
        send(commands, "commit")
        self._committed.append(send(commands, "retain"))

    def _drain(self) -> str:
        """Wait for all that was committed, and return the first fault."""
        fault = ""
        with self._objc.pool():
            while self._committed:
                self._send(self._committed[0], "waitUntilCompleted")
                with self._objc.owning(self._committed.pop(0)) as commands:
                    if self._send(commands, "status") != STATUS_COMPLETED:
                        fault = fault or self._objc.describe(self._send(commands, "error"))
        return fault
