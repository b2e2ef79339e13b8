"""The sampler's loops. They follow llama.cpp's rules, in its order."""

import numpy as np

from libc.math cimport exp, fabs, log
from libc.stdint cimport uint64_t


def uniform(uint64_t seed, uint64_t position, uint64_t stream=0):
    """A number in [0, 1) that depends on its arguments alone, so drafting cannot shift it."""
    return (_mix(_mix(_mix(seed) ^ position) ^ stream) >> 11) / <double>(1ULL << 53)


cdef inline uint64_t _mix(uint64_t x) noexcept nogil:
    # SplitMix64's output function.
    x += 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


def penalise(float[::1] logits, const int[::1] recent, float repeat, float frequency, float presence):
    """Apply the three penalties, once for each distinct token in `recent`."""
    cdef int[::1] counts = np.zeros(logits.shape[0], np.int32)
    cdef Py_ssize_t index
    cdef int token
    with nogil:
        for index in range(recent.shape[0]):
            if recent[index] >= 0:
                counts[recent[index]] += 1
        for index in range(recent.shape[0]):
            token = recent[index]
            if token >= 0 and counts[token]:
                logits[token] = logits[token] * repeat if logits[token] <= 0 else logits[token] / repeat
                logits[token] -= counts[token] * frequency + presence
                counts[token] = 0


def repeat_lengths(const int[::1] recent, int shortest, int longest):
    """For each token that once followed the present suffix, the longest such match."""
    cdef Py_ssize_t count = recent.shape[0], follower
    cdef int length
    cdef dict lengths = {}
    for follower in range(1, count):
        length = 0
        while (
            length < longest
            and length < follower
            and recent[follower - 1 - length] == recent[count - 1 - length]
        ):
            length += 1
        if length >= shortest and recent[follower] >= 0:
            lengths[recent[follower]] = max(length, lengths.get(recent[follower], 0))
    return lengths


def weigh(const float[::1] logits, double typical_p, double top_p, double min_p,
          double temperature, Py_ssize_t min_keep):
    """Probabilities for logits in descending order: 0 where a filter removes the token."""
    result = np.empty(logits.shape[0])
    cdef double[::1] weights = result
    cdef Py_ssize_t index, best = 0
    with nogil:
        for index in range(logits.shape[0]):
            weights[index] = exp(<double>logits[index] - logits[0])
        _normalise(weights)
    if typical_p < 1:
        _keep_typical(weights, typical_p, min_keep)
    with nogil:
        _keep_likely(weights, top_p, min_p, min_keep)
        while not weights[best]:
            best += 1
        for index in range(best, logits.shape[0]):
            if weights[index]:
                weights[index] = exp((<double>logits[index] - logits[best]) / temperature)
        _normalise(weights)
    return result


cdef void _normalise(double[::1] weights) noexcept nogil:
    cdef Py_ssize_t index
    cdef double total = 0
    for index in range(weights.shape[0]):
        total += weights[index]
    for index in range(weights.shape[0]):
        weights[index] /= total


cdef _keep_typical(double[::1] weights, double mass, Py_ssize_t min_keep):
    """Keep the tokens whose surprise is nearest the entropy."""
    cdef Py_ssize_t index, rank
    cdef double entropy = 0, kept = 0
    cdef double[::1] distances = np.empty(weights.shape[0])
    for index in range(weights.shape[0]):
        if weights[index]:
            entropy -= weights[index] * log(weights[index])
    for index in range(weights.shape[0]):
        distances[index] = fabs(-log(weights[index]) - entropy)
    cdef Py_ssize_t[::1] order = np.argsort(distances, kind="stable")
    for rank in range(weights.shape[0]):
        if kept > mass and rank >= min_keep:
            weights[order[rank]] = 0
        kept += weights[order[rank]]
    _normalise(weights)


cdef void _keep_likely(double[::1] weights, double top_p, double min_p,
                       Py_ssize_t min_keep) noexcept nogil:
    """Top-p, then min-p. Each keeps a prefix of the survivors, so one walk serves both."""
    cdef Py_ssize_t index, kept = 0
    cdef double mass = 0, best = 0
    for index in range(weights.shape[0]):
        if not weights[index]:
            continue
        best = max(best, weights[index])
        if kept >= max(min_keep, 1) and (mass >= top_p < 1 or weights[index] < best * min_p):
            weights[index] = 0
        else:
            mass += weights[index]
            kept += 1


def draw(const double[::1] weights, double point):
    """The index at `point`, in [0, 1), of the weights laid end to end."""
    cdef Py_ssize_t index, chosen = 0
    cdef double total = 0
    with nogil:
        for index in range(weights.shape[0]):
            total += weights[index]
        point *= total
        for index in range(weights.shape[0]):
            if weights[index]:
                chosen = index
                point -= weights[index]
                if point < 0:
                    break
    return chosen
