"""A key that changes the arithmetic, and that nothing read, is a feature that would go wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# Keys under an architecture's name, each with the values at which it changes nothing.
_ARITHMETIC: Mapping[str, tuple[float, ...]] = {
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (1,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attention.rope_pattern": (1,),
    "ssm.v_head_reordered": (1,),
}
_REWRITING = ("prism.",)  # Whole groups of keys that say how the weights are stored.


class WatchedKeys(dict[str, Any]):
    """A file's metadata, which remembers what was asked for."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def unread(self, architecture: str) -> Iterator[str]:
        for key, value in self.items():
            neutral = _ARITHMETIC.get(key.removeprefix(f"{architecture}."))
            matters = not np.isin(value, neutral).all() if neutral else key.startswith(_REWRITING)
            if matters and key not in self._read:
                yield key
