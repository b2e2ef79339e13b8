"""An Objective-C runtime with just enough of Metal, reached through real C function pointers.

It keeps reference counts and autorelease pools, holds callers to Metal's order of calls, and
runs dispatches on the emulator. What would crash or leak on a Mac goes into `violations`.
"""

import ctypes
import itertools
import mmap
import re
import threading
from types import SimpleNamespace

from bee_backend_metal import objc

from bee_core.contracts.errors import DeviceError

from . import selector_table
from .gpu import Kernel, guarded

TABLE = selector_table.excerpt()
CLASSES = ("NSString", "MTLCompileOptions", "MTLResidencySetDescriptor")
COMPLETED, FAILED = 4, 5


class FakeRuntime:
    """Selectors in `failing` return nil or fail, and `answers` overrides plain properties."""

    kernel_type = Kernel

    def __init__(self, failing=(), *, macos=15, executes=True, fault="planted", **answers):
        self.violations = []
        self.objects = {}
        self.sent = []
        self.failing = set(failing)
        self._executes, self._fault = executes, fault
        self._answers = {
            "recommendedMaxWorkingSetSize": 11 << 30,
            "maxBufferLength": 8 << 30,
            "supportsFamily": True,
            "respondsToSelector": macos >= 15,
            "threadExecutionWidth": 32,
            "maxTotalThreadsPerThreadgroup": 1024,
        } | answers
        self._ids = itertools.count(0x7000_0000_0000, 16)  # Too wide for a 32-bit prototype.
        self._classes = {name: next(self._ids) for name in CLASSES[: 3 if macos >= 15 else 2]}
        self._selectors, self._callbacks, self._thread = {}, [], threading.local()
        self.runtime = objc.Runtime(self._address_of)
        self.runtime.fake = self  # The callbacks must live as long as anything can call them.

    @property
    def _pools(self):
        return vars(self._thread).setdefault("pools", [])

    def _address_of(self, symbol, selector):
        if selector:  # With the wheel's prototype, so that a wrong one garbles the arguments.
            recorded = TABLE["selectors"].get(selector, {"encoding": objc.PROTOTYPES[selector]})
            result, *arguments = recorded["encoding"].replace("*", "^v", 1).split()
            encoding, function = " ".join([result, "@", ":", *arguments]), self._send
        else:
            encoding, function = objc.FUNCTIONS[symbol], getattr(self, symbol)

        def guarded_call(*arguments):
            try:
                return function(*arguments)
            except Exception as fault:  # It cannot pass through C.
                self.violations.append(f"{selector or symbol}: {fault!r}")
                return 0

        self._callbacks.append(objc.prototype(encoding)(guarded_call))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    # The runtime's functions.

    def objc_getClass(self, name):
        return self._classes.get(name.decode())

    def sel_registerName(self, name):
        return self._selectors.setdefault(name.decode(), next(self._ids))

    def objc_autoreleasePoolPush(self):
        self._pools.append([])
        return len(self._pools)

    def objc_autoreleasePoolPop(self, token):
        assert token == len(self._pools), "pools are popped out of order"
        for address in reversed(self._pools.pop()):
            self.release(self.objects[address])

    def MTLCreateSystemDefaultDevice(self):
        return None if self.failing & {"device", "default device"} else self._new("device")

    def MTLCopyAllDevices(self):
        return self._new("array", items=[] if "device" in self.failing else [self._new("device")])

    def _new(self, kind, **fields):
        address = next(self._ids)
        self.objects[address] = SimpleNamespace(kind=kind, address=address, holders=1, **fields)
        return address

    def _autoreleased(self, kind, **fields):
        assert self._pools, f"a {kind} leaks, as there is no autorelease pool"
        self._pools[-1].append(self._new(kind, **fields))
        return self._pools[-1][-1]

    def _get(self, address, kind):
        assert self.objects[address].kind == kind
        return self.objects[address]

    def _send(self, receiver, registered, *arguments):
        (selector,) = (name for name, value in self._selectors.items() if value == registered)
        self.sent.append(selector)
        name = selector.split(":")[0]
        if receiver in self._classes.values():
            return self._send_to_class(receiver, name, *arguments)
        assert receiver in self.objects, "the receiver is nil, or was freed"
        if name in self.failing and name != "commit":
            if selector.endswith("error:"):
                error = self._autoreleased("error", text="notes\n7:1: error: planted")
                ctypes.c_void_p.from_address(arguments[-1]).value = error
            return None
        if name in self._answers:
            return self._answers[name]
        target = self.objects[receiver]
        result = (getattr(self, f"{target.kind}_{name}", None) or getattr(self, name))(
            target, *arguments
        )
        if result in self.objects and selector in TABLE["selectors"]:
            pooled = any(result in pool for pool in self._pools)
            assert pooled != TABLE["selectors"][selector]["owned"], "the fake's ownership is wrong"
        return result

    def _send_to_class(self, receiver, name, *arguments):
        if receiver == self._classes["NSString"]:
            return self._autoreleased("string", text=ctypes.string_at(arguments[0]).decode())
        assert name == "new"
        is_options = receiver == self._classes["MTLCompileOptions"]
        return self._new("options", fast=True, version=0) if is_options else self._new("descriptor")

    # Foundation.

    def retain(self, target):
        target.holders += 1
        return target.address

    def release(self, target):
        target.holders -= 1
        if not target.holders:
            del self.objects[target.address]
            for item in getattr(target, "items", ()):
                self.release(self.objects[item])
            assert not getattr(target, "is_open", False), "an encoder is freed while open"
            assert not getattr(target, "resident", 0), "a buffer is still in a residency set"
            assert getattr(target, "state", "") != "committed", "a status was never read"

    def array_firstObject(self, array):
        return next(iter(array.items), None)

    def string_UTF8String(self, string):
        string.bytes = ctypes.create_string_buffer(string.text.encode())
        return ctypes.addressof(string.bytes)

    def error_localizedDescription(self, error):
        return self._autoreleased("string", text=error.text)

    # The device and its memory.

    def device_name(self, device):
        return self._autoreleased("string", text="Fake M4")

    def device_newCommandQueue(self, device):
        return self._new("queue", residency=None)

    def device_newBufferWithLength(self, device, length, options):
        assert 0 < length <= self._answers["maxBufferLength"] and options == 0
        memory = guarded(length)
        return self._new("buffer", start=memory.ctypes.data, length=length, memory=memory)

    def device_newBufferWithBytesNoCopy(self, device, start, length, options, deallocator):
        assert start % mmap.PAGESIZE == length % mmap.PAGESIZE == options == 0 and not deallocator
        return self._new("buffer", start=start, length=length, memory=None)

    def buffer_contents(self, buffer):
        return buffer.start

    def device_newResidencySetWithDescriptor(self, device, descriptor, error):
        self._get(descriptor, "descriptor")
        return self._new("residency")

    def queue_addResidencySet(self, queue, residency):
        queue.residency = self._get(residency, "residency")

    def queue_removeResidencySet(self, queue, residency):
        assert queue.residency is self._get(residency, "residency")

    def residency_addAllocation(self, residency, buffer):
        self._get(buffer, "buffer").resident = True

    def residency_removeAllocation(self, residency, buffer):
        assert vars(self._get(buffer, "buffer")).pop("resident")

    def residency_commit(self, residency):
        pass

    residency_requestResidency = residency_endResidency = residency_commit

    # Compiling.

    def options_setFastMathEnabled(self, options, enabled):
        options.fast = enabled

    def options_setLanguageVersion(self, options, version):
        options.version = version

    def device_newLibraryWithSource(self, device, source, options, error):
        options, text = self._get(options, "options"), self._get(source, "string").text
        assert not options.fast and options.version == TABLE["constants"]["MTLLanguageVersion3_0"]
        assert not re.search(r'#include "', text), "a library from source has no include path"
        return self._new("library", text=text)

    def library_newFunctionWithName(self, library, name):
        return self._new("function", text=library.text, name=self._get(name, "string").text)

    def device_newComputePipelineStateWithFunction(self, device, function, error):
        function = self._get(function, "function")
        kernel = self.kernel_type(function.text, function.name) if self._executes else None
        return self._new("pipeline", kernel=kernel)

    # Running.

    def queue_commandBuffer(self, queue):
        return self._autoreleased("commands", state="new", encoder=None, work=[], fault="")

    def commands_computeCommandEncoder(self, commands):
        assert commands.state == "new" and not commands.encoder
        address = self._autoreleased("encoder", is_open=True, work=commands.work, bound={})
        commands.encoder = self.objects[address]
        return address

    def encoder_setComputePipelineState(self, encoder, pipeline):
        encoder.pipeline = self._get(pipeline, "pipeline")

    def encoder_setBytes(self, encoder, start, length, index):
        assert index == 0 and length <= 4096
        encoder.inline = ctypes.string_at(start, length)

    def encoder_setBuffers(self, encoder, buffers, offsets, span):
        assert span.location == 1 and span.length <= 30
        arrays = ((ctypes.c_uint64 * span.length).from_address(at) for at in (buffers, offsets))
        encoder.bound = [(self._get(b, "buffer"), at) for b, at in zip(*arrays, strict=True)]
        assert all(at < buffer.length for buffer, at in encoder.bound)

    def encoder_dispatchThreadgroups(self, encoder, grid, threads):
        assert encoder.is_open and threads.height == threads.depth == 1
        if kernel := encoder.pipeline.kernel:  # As Metal's validation layer does.
            for nbytes, (buffer, at) in zip(kernel.struct_bytes, encoder.bound, strict=True):
                assert buffer.length - at >= nbytes, "a buffer is shorter than its element"
        sizes = (grid.width, grid.height, grid.depth), threads.width
        encoder.work.append((encoder.pipeline.kernel, encoder.inline, encoder.bound, sizes))

    def encoder_endEncoding(self, encoder):
        assert encoder.is_open
        encoder.is_open = False

    def commands_commit(self, commands):
        assert commands.state == "new" and not commands.encoder.is_open
        commands.state = "committed"

    def commands_waitUntilCompleted(self, commands):
        assert commands.state == "committed", "this would wait for ever"
        commands.state, commands.fault = "done", self._fault if "commit" in self.failing else ""
        for kernel, inline, bound, sizes in commands.work if self._executes else ():
            assert all(buffer.holders for buffer, _ in bound), "a buffer was freed while in use"
            try:
                self.execute(kernel, inline, bound, sizes)
            except DeviceError as fault:
                commands.fault = str(fault)

    def execute(self, kernel, inline, bound, sizes):
        kernel.bind(inline, [buffer.start + at for buffer, at in bound], *sizes)()

    def commands_status(self, commands):
        assert commands.state == "done"
        return FAILED if commands.fault else COMPLETED

    def commands_error(self, commands):
        return self._autoreleased("error", text=commands.fault)
