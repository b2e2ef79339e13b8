"""Attention under a rule that says which keys each row sees."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from .fusing import fused

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Of sequence, head, row and key.

_skipping_hidden_tiles = fused(flex_attention)


class Mask:
    """FlexAttention skips the hidden tiles, which are most. On a CPU it has no gradient."""

    def __init__(
        self, rule: Rule, sequences: int, rows: int, keys: int, device: torch.device
    ) -> None:
        create = create_block_mask if device.type == "cuda" else create_mask
        self._mask = create(rule, sequences, 1, rows, keys, device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if q.is_cuda:
            return _skipping_hidden_tiles(
                q, k, v, block_mask=self._mask, scale=scale, enable_gqa=True
            )
        return functional.scaled_dot_product_attention(
            q, k, v, self._mask, scale=scale, enable_gqa=True
        )
