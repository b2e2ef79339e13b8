"""Pair merging for BPE and SentencePiece, straight from a GGUF's packed strings.

Preparing a vocabulary takes one pass of hashing and makes no Python object per token, which is
what keeps it out of the start-up time.
"""

from heapq import heappop, heappush

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from cpython cimport array

import array
import os

cdef array.array INTS = array.array("i")
cdef uint64_t SEED = int.from_bytes(os.urandom(8), "little")  # No file can plan collisions.


cdef inline int32_t[::1] _filled(Py_ssize_t length, int32_t value):
    cdef int32_t[::1] values = array.clone(INTS, length, False)
    values[:] = value
    return values


cdef class StringTable:
    """`count` strings, each after its 64-bit length, found by index or by content."""

    cdef bytes packed
    cdef int32_t[::1] starts  # Of each entry, and then the end of the last.
    cdef int32_t[::1] slots  # Open addressing, at most half full: an index, or -1.
    cdef Py_ssize_t longest

    def __init__(self, bytes packed not None, Py_ssize_t count):
        cdef const char *data = packed
        cdef Py_ssize_t index, start = 0, size = len(packed)
        cdef uint64_t length
        if not 0 <= count <= size // 8 or size >= 2**31:
            raise ValueError("the count does not fit the packed strings")
        self.packed = packed
        self.starts = _filled(count + 1, 0)
        self.slots = _filled(2 << (<object>count).bit_length(), -1)
        for index in range(count):
            if size - start < 8:
                raise ValueError("the packed strings end early")
            memcpy(&length, data + start, 8)
            if length > <uint64_t>(size - start - 8):
                raise ValueError("the packed strings end early")
            self.starts[index + 1] = start + 8 + length
            self.longest = max(self.longest, <Py_ssize_t>length)
            self.slots[self.slot(data + start + 8, length)] = index
            start += 8 + length

    cdef Py_ssize_t slot(self, const char *text, Py_ssize_t length) noexcept:
        """The slot that holds `text`, or the empty one where it would go."""
        cdef const char *data = self.packed
        cdef uint64_t code = SEED, mask = self.slots.shape[0] - 1
        cdef Py_ssize_t i, start
        for i in range(length):
            code = (code ^ <unsigned char>text[i]) * 0x9E3779B97F4A7C15ULL
        code >>= 32
        while (i := self.slots[code & mask]) >= 0:
            start = self.starts[i] + 8
            if self.starts[i + 1] - start == length and memcmp(data + start, text, length) == 0:
                break
            code += 1
        return code & mask

    cdef inline int32_t index(self, const char *text, Py_ssize_t length) noexcept:
        return self.slots[self.slot(text, length)] if length <= self.longest else -1

    def find(self, bytes text not None):
        """The index of `text` (the last, if it repeats), or -1."""
        return self.index(text, len(text))

    def __len__(self):
        return self.starts.shape[0] - 1

    def __getitem__(self, Py_ssize_t index):
        if not 0 <= index < self.starts.shape[0] - 1:
            raise IndexError(index)
        return self.packed[self.starts[index] + 8 : self.starts[index + 1]]


cdef class Merger:
    """Joins neighbouring symbols, lowest rank first and then leftmost, until no pair has a rank."""

    cdef int32_t rank(self, const char *text, int32_t left, int32_t right, int32_t end) noexcept:
        """The rank of joining text[left:right] to text[right:end], or -1."""
        return -1

    def merge(self, bytes word not None):
        """Cut UTF-8 `word` into its merged symbols."""
        cdef const char *text = word
        cdef int32_t size = len(word), at, last = -1, right
        # Indexed by a symbol's first byte: its neighbours, and the rank of joining the next one.
        cdef int32_t[::1] before = _filled(size + 1, -1)
        cdef int32_t[::1] after = _filled(size + 1, size)
        cdef int32_t[::1] ranks = _filled(size + 1, -1)
        cdef list queue = []
        cdef int64_t entry

        for at in range(size):
            if at == 0 or text[at] & 0xC0 != 0x80:
                before[at] = last
                if last >= 0:
                    after[last] = at
                last = at
        at = 0
        while at < size:
            self.offer(text, size, at, &after[0], &ranks[0], queue)
            at = after[at]

        while queue:
            entry = heappop(queue)
            at = entry & 0x7FFFFFFF
            if ranks[at] != entry >> 32:
                continue  # One of the two has been joined to something else since.
            right = after[at]
            ranks[right] = -1
            after[at] = after[right]
            before[after[at]] = at
            self.offer(text, size, at, &after[0], &ranks[0], queue)
            if before[at] >= 0:
                self.offer(text, size, before[at], &after[0], &ranks[0], queue)

        symbols = []
        at = 0
        while at < size:
            symbols.append(text[at : after[at]])
            at = after[at]
        return symbols

    cdef int offer(
        self, const char *text, int32_t size, int32_t at, int32_t *after, int32_t *ranks, list queue
    ) except -1:
        cdef int32_t right = after[at]
        ranks[at] = self.rank(text, at, right, after[right]) if right < size else -1
        if ranks[at] >= 0:
            heappush(queue, <int64_t>ranks[at] << 32 | at)
        return 0


cdef class ListedMerger(Merger):
    """BPE: a pair's rank is the place of "left right" in the list of merges."""

    cdef StringTable merges
    cdef bytearray key  # Scratch. It is only used with the GIL held, so threads may share it.

    def __init__(self, StringTable merges not None):
        self.merges = merges
        self.key = bytearray(merges.longest + 1)

    cdef int32_t rank(self, const char *text, int32_t left, int32_t right, int32_t end) noexcept:
        cdef char *key = self.key
        if end - left >= self.merges.longest:
            return -1
        memcpy(key, text + left, right - left)
        key[right - left] = b" "
        memcpy(key + right - left + 1, text + right, end - right)
        return self.merges.index(key, end - left + 1)


cdef class ScoredMerger(Merger):
    """SentencePiece: a pair's rank is that of the token which it would make."""

    cdef StringTable tokens
    cdef const int32_t[::1] ranks

    def __init__(self, StringTable tokens not None, const int32_t[::1] ranks not None):
        if ranks.shape[0] != len(tokens):
            raise ValueError("each token needs one rank")
        self.tokens = tokens
        self.ranks = ranks

    cdef int32_t rank(self, const char *text, int32_t left, int32_t right, int32_t end) noexcept:
        cdef int32_t token = self.tokens.index(text + left, end - left)
        return self.ranks[token] if token >= 0 else -1
