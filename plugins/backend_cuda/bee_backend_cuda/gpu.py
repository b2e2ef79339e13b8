"""One card and one stream on it. Nothing else in this package talks to CUDA.

CuPy gives memory, graphs, NVRTC and cuBLAS. Launches go straight to the driver, because CuPy
cannot ask for a kernel to start while the one before it still runs.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bee_core import ConfigError
from bee_core.contracts.arrays import Bytes
from bee_core.contracts.errors import DeviceError

from . import cards
from .compiler import Compiler
from .launches import Gemm, Launch, Module, Parameters, Work
from .varying import Resolved, varying

Task = Callable[[Resolved], None]

_OUT_OF_MEMORY = 2
_STATIC_SHARED, _MAX_DYNAMIC_SHARED = 1, 8
_EARLY_START = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PARAMETERS, _PARAMETER_BYTES = 1, 2
_FLOAT32, _FLOAT16, _COMPUTE_FLOAT32, _ANY_ALGORITHM = 0, 2, 68, -1


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Graph:
    """Tasks recorded once, and then launched as one."""

    def __init__(self, runtime: Any, stream: int, tasks: Sequence[Task], sizes: Resolved) -> None:
        self._runtime, self._stream = runtime, stream
        runtime.streamBeginCapture(stream)
        try:
            for task in tasks:
                task(sizes)
        finally:
            recorded = runtime.streamEndCapture(stream)
        self._executable = runtime.graphInstantiate(recorded)
        runtime.graphDestroy(recorded)

    def __call__(self) -> None:
        self._runtime.graphLaunch(self._executable, self._stream)

    def close(self) -> None:
        self._runtime.graphExecDestroy(self._executable)


class Gpu:
    """Every call is queued on the stream, in order. Only `wait` blocks."""

    def __init__(self, card: cards.Card) -> None:
        try:
            import cupy
            from cupy_backends.cuda.api import driver, runtime
            from cupy_backends.cuda.libs import cublas

            self._compiler = Compiler(card.architecture)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"The CUDA libraries do not load ({str(error).strip().splitlines()[0]}). Run "
                f"{cards.install_command(cards.cupy_cuda_version() or 13)}."
            ) from error
        self.card = card
        self._driver, self._runtime, self._cublas = driver, runtime, cublas
        self.enter()
        self._cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream: int = self._cupy_stream.ptr
        self._modules: dict[Module, int] = {}
        self._functions: dict[tuple[Module, str], ctypes.c_void_p] = {}
        self._blas = 0
        # One CUlaunchAttribute: its id, padding, and a value of 64 bytes.
        self._early_start = (ctypes.c_int * 18)(_EARLY_START, 0, 1)

    def enter(self) -> None:
        """Make this card the calling thread's."""
        self._runtime.setDevice(self.card.index)

    def allocate(self, nbytes: int) -> int:
        """Zeroed memory."""
        try:
            address: int = self._runtime.malloc(max(nbytes, 1))
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise ConfigError(
                f"{self.card} has {self.free_bytes() / 2**30:.1f} GiB free, but "
                f"{nbytes / 2**30:.1f} GiB more are needed. Close other programs that use it, "
                "lower --ctx-size or --gpu-layers, or choose a smaller --cache-type-k and -v."
            ) from None
        self._runtime.memsetAsync(address, 0, nbytes, self.stream)
        return address

    def free(self, address: int) -> None:
        self._runtime.free(address)

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0])

    def allocate_mapped(self, nbytes: int) -> Bytes:
        """Host memory that kernels can write, at the same address."""
        address = self._runtime.hostAlloc(nbytes, self._runtime.hostAllocMapped)
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def free_mapped(self, array: Bytes) -> None:
        self._runtime.freeHost(array.ctypes.data)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        runtime = self._runtime
        self._checked(
            runtime.memcpyAsync, target, source, nbytes, runtime.memcpyDefault, self.stream
        )

    def copy_aside(self, target: int, source: int, nbytes: int) -> None:
        """A copy beside the stream, from any thread, which is done when this returns."""
        self._checked(self._runtime.memcpy, target, source, nbytes, self._runtime.memcpyDefault)

    def copy_lines(
        self, target: tuple[int, int], source: tuple[int, int], nbytes: int, lines: int
    ) -> None:
        """Copy `lines` runs of bytes. Each end is an address and a pitch."""
        runtime = self._runtime
        runtime.memcpy2DAsync(*target, *source, nbytes, lines, runtime.memcpyDefault, self.stream)

    def upload(self, address: int, array: np.ndarray) -> None:
        """The driver has taken its copy of `array` when this returns."""
        array = np.ascontiguousarray(array)
        self.copy(address, array.ctypes.data, array.nbytes)

    def wait(self) -> None:
        self._checked(self._runtime.streamSynchronize, self.stream)

    def waiter(self, *, sleeps: bool) -> Callable[[], None]:
        """A call, for any thread to make once, that waits until what is queued now is done."""
        runtime = self._runtime
        flags = runtime.eventDisableTiming | (runtime.eventBlockingSync if sleeps else 0)
        event = runtime.eventCreateWithFlags(flags)
        runtime.eventRecord(event, self.stream)

        def wait() -> None:
            self.enter()
            self._checked(runtime.eventSynchronize, event)
            runtime.eventDestroy(event)

        return wait

    def load(self, modules: Iterable[Module]) -> None:
        images = self._compiler.images(m for m in modules if m not in self._modules)
        for module, image in images.items():
            self._modules[module] = self._driver.moduleLoadData(image)

    def prepare(self, work: Work) -> Task:
        """A call that queues this work, for a batch of the sizes that it is given."""
        return self._launch(work) if isinstance(work, Launch) else self._gemm(work)

    def run(self, work: Work) -> None:
        """Queue work of which nothing varies."""
        self.prepare(work)(Resolved())

    def record(self, tasks: Sequence[Task], sizes: Resolved) -> Graph:
        return Graph(self._runtime, self.stream, tasks, sizes)

    def close(self) -> None:
        self.wait()
        if self._blas:
            self._cublas.destroy(self._blas)
        for module in self._modules.values():
            self._driver.moduleUnload(module)

    def _checked(self, call: Callable[..., None], *arguments: int) -> None:
        """For the calls that report a fault of the work queued before them."""
        try:
            call(*arguments)
        except self._runtime.CUDARuntimeError as error:
            raise self._failure(str(error)) from error

    def _failure(self, cause: str) -> DeviceError:
        return DeviceError(
            f"{self.card} failed ({cause}). Start Bee again, and check the card with "
            "`bee doctor --backend cuda`."
        )

    def _function(self, module: Module, kernel: str) -> ctypes.c_void_p:
        if (module, kernel) not in self._functions:
            self.load([module])
            function = self._driver.moduleGetFunction(self._modules[module], kernel)
            room = self.card.shared_bytes - self._driver.funcGetAttribute(_STATIC_SHARED, function)
            self._driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED, room)
            self._functions[module, kernel] = ctypes.c_void_p(function)
        return self._functions[module, kernel]

    def _launcher(
        self, module: Module, kernel: str, threads: int, shared_bytes: int, *grid: int
    ) -> Callable[[object], int] | None:
        """The driver's call, which lacks only the parameters; None for an empty grid."""
        if not all(grid):
            return None
        config = _LaunchConfig(
            (*grid, 1, 1)[:3],
            (threads, 1, 1),
            shared_bytes,
            self.stream,
            ctypes.addressof(self._early_start),
            self._compiler.architecture >= 90,
        )
        function = self._function(module, kernel)
        return functools.partial(
            cards.driver().cuLaunchKernelEx, ctypes.byref(config), function, None
        )

    def _launch(self, launch: Launch) -> Task:
        module, kernel, grid, threads, arguments, shared_bytes, *_ = launch
        launcher = varying(self._launcher, module, kernel, threads, shared_bytes, *grid)
        parameters = Parameters(arguments)
        size = ctypes.c_size_t(len(parameters.packed))
        extra = (ctypes.c_void_p * 5)(
            *(_PARAMETERS, ctypes.addressof(parameters.packed)),
            *(_PARAMETER_BYTES, ctypes.addressof(size)),
        )

        def task(sizes: Resolved, keep_alive: object = size) -> None:
            if call := sizes[launcher]:
                parameters.pack(sizes)
                if status := call(extra):
                    raise self._failure(f"{kernel}: {cards.describe_status(status)}")

        return task

    def _gemm(self, gemm: Gemm) -> Task:
        if not self._blas:
            self._blas = self._cublas.create()
        factors = np.array([gemm.scale, 0], np.float32)

        def task(sizes: Resolved) -> None:
            rows = sizes.of(gemm.rows)
            # cuBLAS is column-major, so it sees weights.T and x.T, and makes out.T.
            with self._cupy_stream:  # CuPy points cuBLAS at its current stream on every call.
                self._cublas.gemmEx(
                    *(self._blas, 1, 0, gemm.outputs, rows, gemm.columns, factors.ctypes.data),
                    *(gemm.weights.address, _FLOAT16, gemm.columns),
                    *(gemm.x.address, _FLOAT16, gemm.columns, factors.ctypes.data + 4),
                    *(gemm.out.address, _FLOAT32, gemm.pitch, _COMPUTE_FLOAT32, _ANY_ALGORITHM),
                )

        return task
