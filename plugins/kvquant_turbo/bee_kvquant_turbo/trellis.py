"""The trellis of the TCQ types: a sliding-window decoder and a Viterbi encoder, in NumPy.

A codebook of b bits has 2^(b + 1) ascending levels, and level i belongs to subset i % 4. The low
bit of each symbol is its path bit. The last nine path bits name a subset, by two parities, and
the symbol's other bits choose a level within it. Kernels can therefore decode whole words of
path bits with XOR, and look levels up with one byte shuffle.

Each run of 64 values has a trellis of its own, whose first state is chosen freely and stored.
"""

import numpy as np
from numpy.typing import NDArray

from bee_core.contracts.arrays import Bytes, Floats

RUN = 64
MEMORY = 8
STATES = 1 << MEMORY
# Ungerboeck's 256-state code for one dimension. Bit k stands for the path bit k values back.
HIGH_TAPS = 0o515
LOW_TAPS = 0o362


def subset(window: NDArray[np.intp]) -> NDArray[np.intp]:
    """The subset that nine path bits name. The newest is bit 0."""
    high, low = (np.bitwise_count(window & taps) & 1 for taps in (HIGH_TAPS, LOW_TAPS))
    return np.asarray(2 * high + low, np.intp)


def level_indices(symbols: Bytes, starts: Bytes) -> NDArray[np.intp]:
    """Decode symbols [runs, RUN]. Bit k of a run's start is the path bit k + 1 before the run."""
    path = np.concatenate([np.unpackbits(starts[:, None], axis=1), symbols & 1], axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(path, MEMORY + 1, axis=1)
    subsets = subset(windows @ (1 << np.arange(MEMORY, -1, -1)))
    return np.asarray((symbols >> 1 << 2) + subsets, np.intp)


def search(targets: Floats, levels: Floats) -> tuple[Bytes, Bytes]:
    """The symbols and starts whose levels lie nearest to targets [runs, RUN]."""
    runs = np.arange(len(targets))
    errors = np.square(targets.T[:, None, None, :] - levels.reshape(-1, 4, 1))
    members, subset_errors = errors.argmin(axis=1), errors.min(axis=1)  # [RUN, 4, runs]
    subsets = subset(np.arange(2 * STATES))

    # A window is a step from state `window >> 1` to state `window % STATES`.
    costs = np.zeros((STATES, len(runs)), np.float32)
    oldest_bits = np.empty((RUN, STATES, len(runs)), np.bool_)
    for step in range(RUN):
        by_window = np.repeat(costs, 2, axis=0) + subset_errors[step, subsets]
        oldest_bits[step] = by_window[STATES:] < by_window[:STATES]
        costs = np.minimum(by_window[STATES:], by_window[:STATES])

    symbols = np.empty(targets.shape, np.uint8)
    state = costs.argmin(axis=0)
    for step in reversed(range(RUN)):
        window = state + STATES * oldest_bits[step, state, runs]
        symbols[:, step] = 2 * members[step, subsets[window], runs] + (window & 1)
        state = window >> 1
    return symbols, state.astype(np.uint8)
