"""One new token for each of many sequences, reading only as much cache as each has filled.

Layout  q and the result are [sequences, kv_heads, group, head_dim]; keys and values are
        [sequences, kv_heads, length, head_dim]. All are contiguous.
Work    A program takes one key head of one sequence. The query heads that share it are the rows
        of a tile, so the cache is read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 64  # Keys.
SMALLEST_DOT = 16


def attend(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float) -> Tensor:
    sequences, kv_heads, group, head_dim = q.shape
    result = torch.empty_like(q)
    rows, columns = (max(SMALLEST_DOT, triton.next_power_of_2(n)) for n in (group, head_dim))
    shape = kv_heads, group, keys.shape[2], head_dim, rows, columns, TILE
    _attend[(sequences * kv_heads,)](q, keys, values, positions, result, scale, *shape, num_warps=2)
    return result


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    result: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    length: tl.constexpr,
    head_dim: tl.constexpr,
    padded_group: tl.constexpr,
    padded_dim: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    filled = tl.load(positions + head // kv_heads).to(tl.int32) + 1
    row, column = tl.arange(0, padded_group)[:, None], tl.arange(0, padded_dim)[None, :]
    own, is_own = (head * group + row) * head_dim + column, (row < group) & (column < head_dim)
    q = tl.load(queries + own, is_own, other=0.0)

    highest = tl.full((padded_group,), -float("inf"), tl.float32)
    total = tl.zeros((padded_group,), tl.float32)
    summed = tl.zeros((padded_group, padded_dim), tl.float32)
    for start in range(0, filled, tile):
        key = start + tl.arange(0, tile)
        cached = (head * length + key[:, None]) * head_dim + column
        is_cached = (key[:, None] < filled) & (column < head_dim)
        k = tl.load(keys + cached, is_cached, other=0.0)
        v = tl.load(values + cached, is_cached, other=0.0)
        scores = tl.where(key[None, :] < filled, tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * fading + tl.sum(weights, 1)
        summed = summed * fading[:, None] + tl.dot(weights.to(v.dtype), v)
        highest = higher
    tl.store(result + own, (summed / total[:, None]).to(q.dtype), is_own)
