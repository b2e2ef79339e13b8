"""The sizes that a GPU's buffers are made to, and the check that a batch stays within them."""

from ..contracts.batch import Batch
from ..contracts.codec import PAGE_TOKENS
from ..contracts.ops import DeltaRule
from ..contracts.program import Limits, PagedCache, Program


def window_reach(program: Program) -> int:
    """The most committed tokens that a later pass may read or seal from a slot's window."""
    cache = program.cache
    reach = cache.tail + PAGE_TOKENS if isinstance(cache, PagedCache) else cache.tokens
    return min(reach, program.limits.context)


def delta_sizes(op: DeltaRule) -> tuple[int, int, int, int, int]:
    """What kernels of the delta rule are compiled for, in the order of `DELTA_SIZE_NAMES`."""
    return op.key_heads, op.value_heads, op.key_dim, op.value_dim, op.convolution.columns


DELTA_SIZE_NAMES = ("KEY_HEADS", "VALUE_HEADS", "KEY_DIM", "VALUE_DIM", "TAPS")


def segments_fit(batch: Batch, limits: Limits) -> bool:
    prefill = batch.role == "prefill"
    most_rows = limits.prefill_rows if prefill else limits.draft_rows
    return len(batch.segments) <= (1 if prefill else limits.slots) and all(
        segment.count <= most_rows and 0 <= segment.slot < limits.slots
        for segment in batch.segments
    )
