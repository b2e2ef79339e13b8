"""The target, writing many conversations at once.

Every row of the batch takes one token a step, whether it reads a prompt or writes an answer, and
starts its next conversation as soon as one ends. So every step has the same shapes, no row idles,
and on a GPU a single CUDA graph serves them all.
"""

from __future__ import annotations

from math import log

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bee_core.contracts import ops
from bee_core.contracts.model import Model

from .fusing import fused
from .network import Network
from .replay import Replayed

LOG_MIN_P = log(0.03)
COLDEST = 1e-6
MOST_ROWS = 4096
CPU_ROWS = 32


def rows_that_fit(target: Model, network: Network, length: int) -> int:
    if network.device.type != "cuda":
        return CPU_ROWS
    for op in target.graph.ops:  # The weights come first.
        for weight in op.weights():
            network.tensor(weight)
    keys = sum(op.k.width for op in target.graph.ops if isinstance(op, ops.Attention))
    row_bytes = 4 * keys * length + 16 * target.vocabulary_size
    return max(1, min(MOST_ROWS, int(0.75 * torch.cuda.mem_get_info()[0] / row_bytes)))


class Sampler:
    def __init__(self, target: Model, network: Network, rows: int, length: int) -> None:
        self._graph, self._network, self.rows = target.graph, network, rows
        device = network.device
        self._caches = {
            op.layer: torch.zeros(
                (2, rows, op.kv_heads, length, op.head_dim), dtype=network.dtype, device=device
            )
            for op in target.graph.ops
            if isinstance(op, ops.Attention)
        }
        self._replayed = Replayed(self._step, device)

    def step(
        self, tokens: NDArray[np.int64], positions: NDArray[np.int64], temperatures: np.ndarray
    ) -> NDArray[np.int64]:
        """Each row's next token. A row forgets what it has read at its position and beyond."""
        warmth = np.maximum(temperatures, COLDEST).astype(np.float32)
        return np.array(self._replayed(tokens, positions, warmth).cpu().numpy())

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        places = self._positions[:, None, None, None].expand_as(k)
        for cache, new in zip(self._caches[layer], (k, v), strict=True):
            cache.scatter_(2, places, new)

    def attend(self, op: ops.Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.store(op.layer, k, v)
        keys, values = self._caches[op.layer]
        grouped = q.reshape(len(q), op.kv_heads, -1, op.head_dim).contiguous()
        if q.is_cuda:
            from . import decode_attention  # Triton comes with PyTorch's GPU builds alone.

            attended = decode_attention.attend(grouped, keys, values, self._positions, op.scale)
        else:
            seen = torch.arange(keys.shape[2]) <= self._positions[:, None, None, None]
            attended = functional.scaled_dot_product_attention(
                grouped, keys, values, seen, scale=op.scale
            )
        return attended.reshape(q.shape)

    def _step(self, tokens: Tensor, positions: Tensor, temperatures: Tensor) -> Tensor:
        assert self._graph.result is not None
        self._positions = positions
        (logits,) = self._network.run(
            self._graph, tokens[:, None], positions[:, None], self, [self._graph.result]
        )
        return _draw(logits[:, 0], temperatures)


@fused
def _draw(logits: Tensor, temperatures: Tensor) -> Tensor:
    scores = (logits.float() - logits.amax(1, keepdim=True)) / temperatures[:, None]
    gumbel = -(-torch.rand_like(scores).clamp(1e-20, 1 - 1e-7).log()).log()
    return torch.where(scores < LOG_MIN_P, -torch.inf, scores + gumbel).argmax(1)
