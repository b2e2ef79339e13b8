"""A step of thousands of kernels, launched as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

WARM_UPS = 2


class Replayed:
    """Calls `step` with arrays as tensors. Their shapes must not change, and the first call
    is repeated. On a GPU nothing waits for the device, and each result overwrites the last.
    """

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self._step, self._device = step, device
        self._inputs: list[Tensor] = []

    def __call__(self, *arrays: np.ndarray) -> Tensor:
        given = [torch.from_numpy(array) for array in arrays]
        if self._device.type != "cuda":
            return self._step(*given)
        if not self._inputs:
            self._capture(given)
        for kept, tensor in zip(self._inputs, given, strict=True):
            kept.copy_(tensor.pin_memory(), non_blocking=True)
        self._graph.replay()
        return self._result

    def _capture(self, given: Sequence[Tensor]) -> None:
        self._inputs = [tensor.to(self._device) for tensor in given]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # Compiles and picks kernels, which capture forbids.
            for _ in range(WARM_UPS):
                self._step(*self._inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._result = self._step(*self._inputs)
