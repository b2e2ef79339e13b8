"""GGUF string arrays: each entry is a 64-bit little-endian length, then that many bytes.

A vocabulary and its merges are half a million entries, too many to walk in Python.
"""

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t
from libc.string cimport memcpy


cdef inline Py_ssize_t _entry_end(const unsigned char[::1] data, Py_ssize_t start) noexcept:
    cdef uint64_t length
    cdef Py_ssize_t room = data.shape[0] - start - 8
    if start < 0 or room < 0:
        return -1
    memcpy(&length, &data[start], 8)
    return start + 8 + <Py_ssize_t>length if length <= <uint64_t>room else -1


def find_end(const unsigned char[::1] data, Py_ssize_t start, Py_ssize_t count):
    """Where `count` entries from `start` end, or -1 if they overrun `data`."""
    while count > 0 and start >= 0:
        start = _entry_end(data, start)
        count -= 1
    return start


def decode(const unsigned char[::1] data):
    """Every entry of `data`. Bytes that are not UTF-8 become U+FFFD."""
    cdef list strings = []
    cdef Py_ssize_t start = 0, end
    while (end := _entry_end(data, start)) >= 0:
        strings.append(
            PyUnicode_DecodeUTF8(<const char *>&data[start] + 8, end - start - 8, "replace")
        )
        start = end
    return strings
