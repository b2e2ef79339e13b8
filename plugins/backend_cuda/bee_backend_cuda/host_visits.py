"""Offload ops: rows go to the host through pinned memory, and the host's answer comes back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bee_core.contracts.arrays import Bytes, Floats
from bee_core.contracts.batch import Batch

from .launches import Receive, Send

if TYPE_CHECKING:
    from .gpu import Gpu


class HostVisits:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pinned: Bytes | None = None
        self._inputs: list[Floats] = []
        self._arrival: Callable[[], None] = gpu.wait

    def send(self, send: Send, rows: int) -> None:
        if not rows:
            return
        floats = self._room(4 * rows * sum(width for _, width in send.inputs)).view(np.float32)
        self._inputs = []
        for place, width in send.inputs:
            self._inputs.append(floats[: rows * width].reshape(rows, width))
            self._gpu.copy(floats.ctypes.data, place.address, 4 * rows * width)
            floats = floats[rows * width :]
        self._arrival = self._gpu.waiter(sleeps=False)

    def receive(self, batch: Batch, receive: Receive, rows: int) -> None:
        assert batch.offload is not None
        self._arrival()
        outputs = batch.offload(receive.name, self._inputs)
        self._gpu.enter()
        for (place, width), values in zip(receive.outputs, outputs, strict=True):
            self._gpu.upload(place.address, np.asarray(values, np.float32).reshape(rows, width))

    def close(self) -> None:
        if self._pinned is not None:
            self._gpu.free_mapped(self._pinned)
            self._pinned = None

    def _room(self, nbytes: int) -> Bytes:
        if self._pinned is None or self._pinned.nbytes < nbytes:
            self.close()
            self._pinned = self._gpu.allocate_mapped(1 << nbytes.bit_length())
        return self._pinned
