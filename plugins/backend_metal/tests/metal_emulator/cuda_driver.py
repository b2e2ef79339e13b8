"""The calls of the CUDA driver that run a kernel on the first card, through ctypes.

All work goes to the default stream, so copies and launches keep their order.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

from bee_core.contracts.errors import DeviceError

COMPUTE_CAPABILITY = 75, 76  # The device attributes of its major and minor number.
PROTOTYPES = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuModuleLoad": [c_void_p, c_char_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}


class Card:
    """It uses the primary context, as CuPy does, so the CUDA backend can run beside it."""

    def __init__(self):
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise DeviceError("There is no NVIDIA driver.") from None
        for function, types in PROTOTYPES.items():
            getattr(self._library, function).argtypes = types
        device, name, self._context = c_int(), ctypes.create_string_buffer(256), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        major, minor = (self._attribute(each, device) for each in COMPUTE_CAPABILITY)
        self.name, self.capability = name.value.decode(), 10 * major + minor

    def allocate(self, nbytes):
        """The address of zeroed memory."""
        address = c_uint64()
        self._call_in_context("cuMemAlloc_v2", byref(address), nbytes)
        self._call_in_context("cuMemsetD8Async", address, 0, nbytes, None)
        return address.value

    def free(self, address):
        self._call_in_context("cuMemFree_v2", address)

    def upload(self, address, array):
        """The array must stay as it is until the next `synchronize`."""
        source = array.ctypes.data
        self._call_in_context("cuMemcpyHtoDAsync_v2", address, source, array.nbytes, None)

    def download(self, array, address):
        self._call_in_context("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)

    def load_function(self, path, name):
        module, function = c_void_p(), c_void_p()
        self._call_in_context("cuModuleLoad", byref(module), bytes(path))
        self._call_in_context("cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch(self, function, grid, threads, addresses):
        """Of a kernel whose parameters are all pointers, and whose shared memory is static."""
        values = (c_uint64 * len(addresses))(*addresses)
        first = ctypes.addressof(values)
        parameters = (c_void_p * len(values))(*range(first, first + ctypes.sizeof(values), 8))
        sizes = (*grid, threads, 1, 1)
        self._call_in_context("cuLaunchKernel", function, *sizes, 0, None, parameters, None)

    def synchronize(self):
        self._call_in_context("cuCtxSynchronize")

    def _attribute(self, attribute, device):
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, device)
        return value.value

    def _call_in_context(self, function, *arguments):
        self._call("cuCtxSetCurrent", self._context)  # It is for one thread, and engines have more.
        self._call(function, *arguments)

    def _call(self, function, *arguments):
        if status := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise DeviceError(f"{function} failed: {name.value.decode() if name else status}.")


@functools.cache
def card():
    return Card()
