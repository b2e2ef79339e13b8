"""Sending weights from their mapped file to the card, while it works on something else.

The card reads only pinned memory at its link's full rate, and one thread cannot fill that so fast.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from bee_core.contracts.arrays import Bytes
from bee_core.contracts.weights import Weight

from .launches import Fetch

if TYPE_CHECKING:
    from .gpu import Gpu

THREADS, PIECE_BYTES = 8, 4 * 2**20
PINNED_BYTES = THREADS * PIECE_BYTES

Piece = tuple[Bytes, int]  # And its address on the card.


class Streamer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._pinned = gpu, gpu.allocate_mapped(PINNED_BYTES)
        self._pool = ThreadPoolExecutor(THREADS, "bee-streaming", initializer=gpu.enter)

    def fetch(self, fetch: Fetch) -> None:
        pieces = [
            each for weight, place in fetch.weights for each in _pieces(weight, place.address)
        ]
        shares = [pieces[thread::THREADS] for thread in range(THREADS)]
        list(self._pool.map(self._send, shares, self._pinned.reshape(THREADS, -1)))
        for launch in fetch.repacking:
            self._gpu.run(launch)
        self._gpu.wait()  # The next fetch writes over what these read.

    def close(self) -> None:
        self._pool.shutdown()
        self._gpu.free_mapped(self._pinned)

    def _send(self, pieces: Sequence[Piece], pinned: Bytes) -> None:
        for piece, address in pieces:
            pinned[: len(piece)] = piece
            self._gpu.copy_aside(address, pinned.ctypes.data, len(piece))


def _pieces(weight: Weight, address: int) -> Iterator[Piece]:
    stored = weight.storage.view(weight.offset, weight.extent)
    runs = weight.shape[0] if weight.stride else 1
    nbytes = weight.nbytes // runs
    for run in range(runs):
        consecutive = stored[run * weight.stride :][:nbytes]
        for start in range(0, nbytes, PIECE_BYTES):
            yield consecutive[start : start + PIECE_BYTES], address + run * nbytes + start
