"""Sending Objective-C messages through ctypes.

On arm64 `objc_msgSend` must be called through the method's exact prototype, so each selector has
one. They are written in Objective-C's type encoding, the result first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from bee_core.contracts.errors import DeviceError


class Size(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("width", "height", "depth"))


class Range(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("location", "length"))


C_TYPES: dict[str, Any] = {
    "v": None,
    "Z": ctypes.c_bool,
    "q": ctypes.c_int64,
    "Q": ctypes.c_uint64,
    "*": ctypes.c_char_p,
    "{MTLSize=QQQ}": Size,
    "{_NSRange=QQ}": Range,
    **dict.fromkeys(("@", "@?", ":", "^v", "^@", "^Q"), ctypes.c_void_p),
}

PROTOTYPES = {
    # Foundation
    "new": "@",
    "retain": "@",
    "release": "v",
    "respondsToSelector:": "Z :",
    "stringWithUTF8String:": "@ *",
    "UTF8String": "*",
    "localizedDescription": "@",
    "firstObject": "@",
    # The device
    "name": "@",
    "supportsFamily:": "Z q",
    "recommendedMaxWorkingSetSize": "Q",
    "maxBufferLength": "Q",
    "newCommandQueue": "@",
    "newBufferWithLength:options:": "@ Q Q",
    "newBufferWithBytesNoCopy:length:options:deallocator:": "@ ^v Q Q @?",
    "contents": "^v",
    # Compiling
    "setFastMathEnabled:": "v Z",
    "setLanguageVersion:": "v Q",
    "newLibraryWithSource:options:error:": "@ @ @ ^@",
    "newFunctionWithName:": "@ @",
    "newComputePipelineStateWithFunction:error:": "@ @ ^@",
    "maxTotalThreadsPerThreadgroup": "Q",
    "threadExecutionWidth": "Q",
    # Residency, from macOS 15 on
    "newResidencySetWithDescriptor:error:": "@ @ ^@",
    "addResidencySet:": "v @",
    "removeResidencySet:": "v @",
    "addAllocation:": "v @",
    "removeAllocation:": "v @",
    "requestResidency": "v",
    "endResidency": "v",
    # Running
    "commandBuffer": "@",
    "computeCommandEncoder": "@",
    "setComputePipelineState:": "v @",
    "setBytes:length:atIndex:": "v ^v Q Q",
    "setBuffers:offsets:withRange:": "v ^@ ^Q {_NSRange=QQ}",
    "dispatchThreadgroups:threadsPerThreadgroup:": "v {MTLSize=QQQ} {MTLSize=QQQ}",
    "endEncoding": "v",
    "commit": "v",
    "waitUntilCompleted": "v",
    "status": "q",  # Two protocols have it, one signed and one not. Either fits the register.
    "error": "@",
}

FUNCTIONS = {
    "objc_getClass": "@ *",
    "sel_registerName": ": *",
    "objc_autoreleasePoolPush": "^v",
    "objc_autoreleasePoolPop": "v ^v",
    "MTLCreateSystemDefaultDevice": "@",
    "MTLCopyAllDevices": "@",
}

_FRAMEWORK = "/System/Library/Frameworks/{0}.framework/{0}"


def prototype(encoding: str) -> Any:
    return ctypes.CFUNCTYPE(*(C_TYPES[code] for code in encoding.split()))


def message_encoding(selector: str) -> str:
    """With the receiver and the selector, which every method takes first."""
    result, *arguments = PROTOTYPES[selector].split()
    return " ".join([result, "@", ":", *arguments])


class Runtime:
    """`address_of(symbol, selector)` finds a C function. The selector is for fakes to go by."""

    def __init__(self, address_of: Callable[[str, str], int]) -> None:
        self._functions = {
            name: prototype(encoding)(address_of(name, "")) for name, encoding in FUNCTIONS.items()
        }
        self._messages = {
            name: (
                prototype(message_encoding(name))(address_of("objc_msgSend", name)),
                self.selector(name),
            )
            for name in PROTOTYPES
        }

    @staticmethod
    @functools.cache
    def system() -> Runtime:
        # The driver reads this as it loads. It gives a command buffer longer before the watchdog.
        os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
        # Without CoreGraphics, a program that has no window gets no default device.
        frameworks = [_FRAMEWORK.format(name) for name in ("Foundation", "CoreGraphics", "Metal")]
        try:
            objc, *_, metal = map(ctypes.CDLL, ["/usr/lib/libobjc.dylib", *frameworks])
        except OSError as fault:
            raise DeviceError(f"The Metal framework did not load: {fault}.") from None

        def address_of(symbol: str, selector: str) -> int:
            function = (metal if symbol.startswith("MTL") else objc)[symbol]
            return ctypes.cast(function, ctypes.c_void_p).value or 0

        return Runtime(address_of)

    def call(self, function: str, *arguments: Any) -> Any:
        return self._functions[function](*arguments)

    def send(self, receiver: int, selector: str, *arguments: Any) -> Any:
        function, registered = self._messages[selector]
        return function(receiver, registered, *arguments)

    def selector(self, name: str) -> int:
        return int(self.call("sel_registerName", name.encode()))

    def find_class(self, name: str) -> Any:
        """None if this release of macOS lacks it."""
        return self.call("objc_getClass", name.encode())

    def string(self, text: str) -> Any:
        """An NSString that lives as long as the current pool."""
        return self.send(self.find_class("NSString"), "stringWithUTF8String:", text.encode())

    def text(self, string: int | None) -> str:
        return str(self.send(string, "UTF8String").decode(errors="replace")) if string else ""

    def describe(self, error: int | None) -> str:
        """An NSError in one line. The compiler's have many, and may begin with warnings."""
        lines = self.text(self.send(error, "localizedDescription")).splitlines() if error else []
        return next(
            (line for line in lines if "error" in line), " ".join(lines) or "no reason given"
        )

    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        """Frees the objects that calls in the block return without handing over ownership."""
        token = self.call("objc_autoreleasePoolPush")
        try:
            yield
        finally:
            self.call("objc_autoreleasePoolPop", token)

    @contextlib.contextmanager
    def owning(self, instance: Any) -> Iterator[Any]:
        """Releases an object that came from a `new` method, if it did come."""
        try:
            yield instance
        finally:
            if instance:
                self.send(instance, "release")
