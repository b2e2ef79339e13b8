"""A pytest plugin that lets AddressSanitizer see the CPU backend's memory.

The backend maps its blocks straight from the system, where an overrun goes unnoticed. Here each
comes from the heap instead, and every byte around it is poisoned.
"""

import ctypes
import importlib
import pkgutil

import numpy as np

from bee_core.builtin import cpu
from bee_core.builtin.cpu import memory

_poison = ctypes.CDLL(None)["__asan_poison_memory_region"]
_poison.argtypes = ctypes.c_void_p, ctypes.c_size_t
MARGIN = 4096  # Wider than a row of most tests, so that a wrong row lands in it too.


def poison(view):
    _poison(view.ctypes.data, view.nbytes)


def allocate(nbytes):
    block = np.zeros(nbytes + 2 * MARGIN, np.uint8)
    start = MARGIN - block.ctypes.data % memory.ALIGNMENT
    poison(block[:start])
    poison(block[start + nbytes :])
    return block[start : start + nbytes]


def install(replacement):
    names = (each.name for each in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}."))
    for module in map(importlib.import_module, names):
        if hasattr(module, "allocate"):
            module.allocate = replacement


def pytest_configure():
    install(allocate)
