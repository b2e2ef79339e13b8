"""All that happens once for a run: the blueprint, its placement and its fit in memory.

The names here are the public planner, which works out for every backend what does not depend on
its kernels: the cache's geometry, the lives of values, a batch's tables and a slot's snapshot.
"""

from .cache_layout import CacheLayout, GroupLayout, RecurrentLayout, Seal, SlotSnapshot
from .liveness import last_uses
from .trees import CHAIN, Kept, PathTable, Tree, Walk, kept_paths

__all__ = [
    "CHAIN",
    "CacheLayout",
    "GroupLayout",
    "Kept",
    "PathTable",
    "RecurrentLayout",
    "Seal",
    "SlotSnapshot",
    "Tree",
    "Walk",
    "kept_paths",
    "last_uses",
]
