"""Pair merging for BPE and SentencePiece, straight from a GGUF's packed strings.

Preparing a vocabulary takes one pass of hashing and makes no Python object per token, which is
what keeps it out of the start-up time.
"""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from cpython cimport array

import array
import os

cdef array.array INTS = array.array("i"), LONGS = array.array("q")
# From this many bytes on, merging takes longer than winning the GIL back.
cdef Py_ssize_t LONG_WORD = 1 << 14
cdef uint64_t SEED = int.from_bytes(os.urandom(8), "little")  # No file can plan collisions.


cdef inline int32_t[::1] _filled(Py_ssize_t length, int32_t value):
    cdef int32_t[::1] values = array.clone(INTS, length, False)
    values[:] = value
    return values


cdef class StringTable:
    """`count` strings, each after its 64-bit length, found by index or by content."""

    cdef bytes packed
    cdef const char *data  # Of `packed`.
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
        self.data = data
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

    cdef Py_ssize_t slot(self, const char *text, Py_ssize_t length) noexcept nogil:
        """The slot that holds `text`, or the empty one where it would go."""
        cdef const char *data = self.data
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

    cdef inline int32_t index(self, const char *text, Py_ssize_t length) noexcept nogil:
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


cdef struct Word:
    const char *text
    int32_t size
    # Indexed by a symbol's first byte: its neighbours, and the rank of joining the next one.
    int32_t *before
    int32_t *after
    int32_t *ranks
    int64_t *queue  # A binary heap of rank << 32 | place.
    Py_ssize_t queued
    char *key  # Scratch for one pair.


cdef inline void _push(Word *word, int64_t entry) noexcept nogil:
    cdef Py_ssize_t at = word.queued
    word.queued += 1
    while at and word.queue[(at - 1) // 2] > entry:
        word.queue[at] = word.queue[(at - 1) // 2]
        at = (at - 1) // 2
    word.queue[at] = entry


cdef inline int64_t _pop(Word *word) noexcept nogil:
    word.queued -= 1
    cdef int64_t least = word.queue[0], moved = word.queue[word.queued]
    cdef Py_ssize_t at = 0, child = 1
    while child < word.queued:
        if child + 1 < word.queued and word.queue[child + 1] < word.queue[child]:
            child += 1
        if word.queue[child] >= moved:
            break
        word.queue[at] = word.queue[child]
        at, child = child, 2 * child + 1
    word.queue[at] = moved
    return least


cdef class Merger:
    """Joins neighbouring symbols, lowest rank first and then leftmost, until no pair has a rank."""

    cdef int32_t rank(self, Word *word, int32_t left, int32_t right, int32_t end) noexcept nogil:
        """The rank of joining text[left:right] to text[right:end], or -1."""
        return -1

    def merge(self, bytes text not None):
        """Cut UTF-8 `text` into its merged symbols. They come one at a time."""
        cdef int32_t size = len(text), at = 0
        cdef int32_t[::1] after = self.symbol_ends(text)
        while at < size:
            yield text[at : after[at]]
            at = after[at]

    cdef int32_t[::1] symbol_ends(self, bytes text):
        cdef int32_t size = len(text)
        cdef int32_t[::1] before = _filled(size + 1, -1)
        cdef int32_t[::1] after = _filled(size + 1, size)
        cdef int32_t[::1] ranks = _filled(size + 1, -1)
        # A join takes one entry and adds two at most, and there are fewer joins than bytes.
        cdef array.array queue = array.clone(LONGS, 2 * <Py_ssize_t>size, False)
        cdef bytearray key = bytearray(size + 1)
        cdef Word word = Word(
            text, size, &before[0], &after[0], &ranks[0], <int64_t *>queue.data.as_voidptr, 0, key
        )
        if size < LONG_WORD:
            self.join_all(&word)
        else:
            with nogil:
                self.join_all(&word)
        return after

    cdef void join_all(self, Word *word) noexcept nogil:
        cdef int32_t at, last = -1, right
        cdef int64_t entry
        for at in range(word.size):
            if at == 0 or word.text[at] & 0xC0 != 0x80:
                word.before[at] = last
                if last >= 0:
                    word.after[last] = at
                last = at
        at = 0
        while at < word.size:
            self.offer(word, at)
            at = word.after[at]

        while word.queued:
            entry = _pop(word)
            at = entry & 0x7FFFFFFF
            if word.ranks[at] != entry >> 32:
                continue  # One of the two has been joined to something else since.
            right = word.after[at]
            word.ranks[right] = -1
            word.after[at] = word.after[right]
            word.before[word.after[at]] = at
            self.offer(word, at)
            if word.before[at] >= 0:
                self.offer(word, word.before[at])

    cdef void offer(self, Word *word, int32_t at) noexcept nogil:
        cdef int32_t right = word.after[at]
        word.ranks[at] = self.rank(word, at, right, word.after[right]) if right < word.size else -1
        if word.ranks[at] >= 0:
            _push(word, <int64_t>word.ranks[at] << 32 | at)


cdef class ListedMerger(Merger):
    """BPE: a pair's rank is the place of "left right" in the list of merges."""

    cdef StringTable merges

    def __init__(self, StringTable merges not None):
        self.merges = merges

    cdef int32_t rank(self, Word *word, int32_t left, int32_t right, int32_t end) noexcept nogil:
        if end - left >= self.merges.longest:
            return -1
        memcpy(word.key, word.text + left, right - left)
        word.key[right - left] = b" "
        memcpy(word.key + right - left + 1, word.text + right, end - right)
        return self.merges.index(word.key, end - left + 1)


cdef class ScoredMerger(Merger):
    """SentencePiece: a pair's rank is that of the token which it would make."""

    cdef StringTable tokens
    cdef const int32_t[::1] ranks

    def __init__(self, StringTable tokens not None, const int32_t[::1] ranks not None):
        if ranks.shape[0] != len(tokens):
            raise ValueError("each token needs one rank")
        self.tokens = tokens
        self.ranks = ranks

    cdef int32_t rank(self, Word *word, int32_t left, int32_t right, int32_t end) noexcept nogil:
        cdef int32_t token = self.tokens.index(word.text + left, end - left)
        return self.ranks[token] if token >= 0 else -1
