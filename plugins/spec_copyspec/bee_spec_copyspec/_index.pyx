# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Finds where the end of a token sequence has occurred before.

A place is the index of the token that follows a match, so it is also where copying starts.
Windows of three sizes are hashed as they roll. Each hash heads a chain of places, latest first,
and a search walks only the start of a chain: the long windows find a long match that many later
short ones would hide.
"""

from libc.stdint cimport int32_t, uint64_t

import numpy as np

cdef enum:
    SIZES = 3
    CANDIDATES = 32  # Places tried in one chain.
    LONGEST = 256  # Matches of this length count as equal.
    FIRST_BITS = 10

cdef int[SIZES] WINDOWS = [24, 8, 3]
cdef uint64_t BASE = 0x9E3779B97F4A7C15


cdef class Index:
    cdef int32_t[::1] tokens
    cdef int32_t[:, ::1] latest  # [size, bucket]: a place, or 0 for none.
    cdef int32_t[:, ::1] earlier  # [size, place]: the next place in its chain.
    cdef uint64_t[SIZES] hashes  # Of the windows that end the sequence.
    cdef uint64_t[SIZES] leaving  # BASE ** window: the weight of the token that rolls out.
    cdef int count, bits

    def __init__(self):
        for size in range(SIZES):
            self.leaving[size] = pow(int(BASE), int(WINDOWS[size]), 2**64)
        self.allocate(FIRST_BITS)

    def extend(self, const int32_t[:] tokens):
        cdef Py_ssize_t total = self.count + tokens.shape[0]
        if total >= self.tokens.shape[0]:
            held = self.tokens[: self.count]
            self.allocate(int(total).bit_length())
            self.append(held)
        self.append(tokens)

    def longest(self):
        """The place and length of the longest match, the latest of equals; (0, 0) for none."""
        cdef int size, place, length, best = 0, best_length = 0
        for size in range(SIZES):
            place = self.earlier[size, self.count]
            for _ in range(CANDIDATES):
                if place == 0:
                    break
                length = self.match(place)
                if length > best_length and length >= WINDOWS[size]:
                    best, best_length = place, length
                place = self.earlier[size, place]
            if best:
                break
        return best, best_length

    def nearest(self, int start, int reach):
        """The longest match of any length within `reach` places from `start`, the first of equals."""
        cdef int place, length, best = 0, best_length = 0
        for place in range(max(start, 1), min(start + reach, self.count)):
            length = self.match(place)
            if length > best_length:
                best, best_length = place, length
        return best, best_length

    cdef allocate(self, int bits):
        self.tokens = np.empty(1 << bits, np.int32)
        self.latest = np.zeros((SIZES, 1 << bits), np.int32)
        self.earlier = np.zeros((SIZES, 1 << bits), np.int32)
        self.bits, self.count = bits, 0
        for size in range(SIZES):
            self.hashes[size] = 0

    cdef void append(self, const int32_t[:] tokens) noexcept nogil:
        cdef Py_ssize_t i
        cdef int size, first
        cdef uint64_t bucket
        for i in range(tokens.shape[0]):
            self.tokens[self.count] = tokens[i]
            self.count += 1
            for size in range(SIZES):
                first = self.count - WINDOWS[size]
                self.hashes[size] = self.hashes[size] * BASE + <uint64_t>tokens[i]
                if first > 0:
                    self.hashes[size] -= self.leaving[size] * <uint64_t>self.tokens[first - 1]
                if first >= 0:
                    bucket = (self.hashes[size] * BASE) >> (64 - self.bits)
                    self.earlier[size, self.count] = self.latest[size, bucket]
                    self.latest[size, bucket] = self.count

    cdef int match(self, int place) noexcept nogil:
        """How many tokens before `place` equal those that end the sequence."""
        cdef int length = 0, limit = min(place, LONGEST)
        while length < limit and (
            self.tokens[place - 1 - length] == self.tokens[self.count - 1 - length]
        ):
            length += 1
        return length
