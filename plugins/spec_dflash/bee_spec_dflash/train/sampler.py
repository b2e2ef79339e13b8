"""The target, writing many conversations at once.

Every row of the batch takes one token a step, whether it reads a prompt or writes an answer, and
starts its next conversation as soon as one ends. All rows write to the same place in a ring of
keys, and a mask hides what is older than a row's conversation. So every step has the same shapes,
no row idles, and on a GPU a single CUDA graph serves them all.
"""

from __future__ import annotations

from collections.abc import Callable
from math import log

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bee_core.contracts import ops
from bee_core.contracts.model import Model

from .network import Network

MIN_P = 0.03
COLDEST = 1e-6
MOST_ROWS = 2048
CPU_ROWS = 32


def rows_that_fit(target: Model, network: Network, length: int) -> int:
    if network.device.type != "cuda":
        return CPU_ROWS
    for op in target.graph.ops:  # The weights come first.
        for weight in op.weights():
            network.tensor(weight)
    keys = sum(op.k.width for op in target.graph.ops if isinstance(op, ops.Attention))
    row_bytes = 4 * keys * length + 24 * target.vocabulary_size
    return max(1, min(MOST_ROWS, int(0.7 * torch.cuda.mem_get_info()[0] / row_bytes)))


class Sampler:
    def __init__(self, target: Model, network: Network, rows: int, length: int) -> None:
        self._graph, self._network, self._length = target.graph, network, length
        device = network.device
        self._rings = {
            op.layer: torch.zeros(
                (2, rows, op.kv_heads, length, op.head_dim), dtype=network.dtype, device=device
            )
            for op in target.graph.ops
            if isinstance(op, ops.Attention)
        }
        self._tokens = torch.zeros(rows, dtype=torch.long, device=device)
        self._positions = torch.zeros_like(self._tokens)
        self._temperatures = torch.ones(rows, device=device)
        self._place = torch.zeros(1, dtype=torch.long, device=device)
        self._chosen = torch.zeros_like(self._tokens)
        self._advance = self._captured() if device.type == "cuda" else self._step

    def step(
        self, tokens: NDArray[np.int64], positions: NDArray[np.int64], temperatures: np.ndarray
    ) -> NDArray[np.int64]:
        """Each row's next token. A row's position rises by one, or is 0 for a new conversation."""
        self._tokens.copy_(torch.from_numpy(tokens))
        self._positions.copy_(torch.from_numpy(positions))
        self._temperatures.copy_(torch.from_numpy(np.maximum(temperatures, COLDEST)))
        self._advance()
        return np.array(self._chosen.cpu().numpy())

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        self._rings[layer].index_copy_(3, self._place, torch.stack([k, v]))

    def attend(self, op: ops.Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.store(op.layer, k, v)
        keys, values = self._rings[op.layer]
        # The heads that share a key stand in for rows, so the ring is read once and never copied.
        grouped = q.reshape(len(q), op.kv_heads, -1, op.head_dim)
        attended = functional.scaled_dot_product_attention(
            grouped, keys, values, attn_mask=self._mask, scale=op.scale
        )
        return attended.reshape(q.shape)

    def _step(self) -> None:
        network = self._network
        ages = (self._place - torch.arange(self._length, device=network.device)) % self._length
        hidden = ages > self._positions[:, None, None, None]
        self._mask = torch.zeros_like(hidden, dtype=network.dtype).masked_fill_(hidden, -torch.inf)
        assert self._graph.result is not None
        (logits,) = network.run(
            self._graph, self._tokens[:, None], self._positions[:, None], self, [self._graph.result]
        )
        scores = logits[:, 0].float()
        scores.sub_(scores.amax(1, keepdim=True)).div_(self._temperatures[:, None])
        scores.masked_fill_(scores < log(MIN_P), -torch.inf)
        noise = torch.empty_like(scores).exponential_().clamp_(min=1e-20).log_()
        self._chosen.copy_(scores.sub_(noise).argmax(1))
        self._place.add_(1).remainder_(self._length)

    def _captured(self) -> Callable[[], None]:
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):  # Loads weights and picks kernels, which capture forbids.
            for _ in range(3):
                self._step()
        torch.cuda.current_stream().wait_stream(warm_up)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._step()
        replay: Callable[[], None] = graph.replay
        return replay
