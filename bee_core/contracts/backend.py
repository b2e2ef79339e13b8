"""Backends: a declaration that works on any machine, and the device that it opens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, runtime_checkable

import attrs

from .arrays import Bytes
from .batch import Batch, Output
from .ops import Graph, Op
from .options import Settings
from .program import Program
from .weights import Weight

TREES = "trees"  # Draft segments may branch.
TAPS = "taps"
EXACT_PREFILL = "exact-prefill"  # Prefill has decoding's arithmetic, so any chunking is the same.
SHARED_PREFILL = "shared-prefill"  # Prompts may join a decode batch: see Segment.prompt.
PAGE_ACCESS = "page-access"  # Its runners are `PageAccess`, so prompts can be kept on disk.
REFERENCE_CODECS = "reference-codecs"  # A codec without kernels runs through NumPy.
CACHE_GROUPS = "cache-groups"  # Layers may differ in head shape, codecs and reach.


class Snapshot(Protocol):
    """A copy of one slot's rolling state, in host memory."""

    @property
    def nbytes(self) -> int: ...


class Runner(Protocol):
    """A compiled program and its cache. Used by one thread at a time."""

    def forward(self, batch: Batch) -> Output:
        """Run a batch. Drafts of the previous batch that were not committed are gone."""

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        """For each slot, keep these rows of its draft segment: a path down from row 0.

        The last `forward`'s output stays valid.
        """

    def save(self, slot: int, length: int) -> Snapshot:
        """Copy the exact window and recurrent state of a slot with `length` committed tokens.

        The window must go back to page `paged(length - 1)`: a restored sequence shares the
        pages before that one, and seals the rest anew.
        """

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        """Put a snapshot into any slot. It may be restored again later."""

    def close(self) -> None:
        """Free the cache and the scratch memory now."""


@runtime_checkable
class Preparing(Protocol):
    """A Runner whose first passes of a new shape are slow, as it lowers or records them."""

    @property
    def preparations(self) -> int:
        """Such passes so far. Controllers learn no costs from a step that had one."""


class PageAccess(Protocol):
    """A Runner whose pages can be copied out, and into any runner of the same program."""

    def read_page(self, page: int) -> Bytes:
        """A flat copy of all that stands behind an id of the pool. Sliding groups have no part."""

    def write_page(self, page: int, data: Bytes) -> None: ...


class WeightReloading(Protocol):
    """A Runner of a card that has `SPLIT_EXPERTS` or the FeedBack op."""

    def reload(self, weight: Weight, rows: range) -> None:
        """These rows have changed in the weight's storage. It may be one that is not in use."""


class Device(Protocol):
    """Holds threads or streams, and one copy of each weight that its runners use."""

    @property
    def description(self) -> str:
        """The hardware and the kernels in use, for the start-up log."""

    def load(self, program: Program) -> Runner: ...

    def close(self) -> None: ...


@attrs.frozen
class Probe:
    """What a backend finds on this machine."""

    description: str  # The device or, if there is none, why not and what to do.
    available: bool
    free_bytes: int = 0  # Of the device's own memory; 0 where it uses the host's.


@attrs.frozen
class Memory:
    """Bytes in host memory and in a device's own."""

    host: int = 0
    device: int = 0

    @property
    def total(self) -> int:
        return self.host + self.device

    def __add__(self, other: Memory) -> Memory:
        return Memory(self.host + other.host, self.device + other.device)


@attrs.frozen
class Footprint:
    """The most that a program will take, at full context."""

    weights: Memory
    kv_cache: Memory  # Pages and windows.
    recurrent_state: Memory
    scratch: Memory
    snapshot: int  # Host bytes of one `Runner.save`.
    # The part of `weights.host` that is read in place from a mapped file and need not be resident.
    pageable: int = attrs.field(default=0, kw_only=True)
    # What the user should know of the placement.
    notes: tuple[str, ...] = attrs.field(default=(), kw_only=True)

    @property
    def total(self) -> Memory:
        return self.weights + self.kv_cache + self.recurrent_state + self.scratch


@attrs.frozen
class Backend:
    name: str
    priority: int  # --backend auto takes the highest that is available.
    ops: frozenset[str]  # Each op's `kind`.
    weight_types: frozenset[str]
    features: frozenset[str]  # Those above, and each name of `Op.needs` that it meets.
    probe: Callable[[Settings], Probe]
    # One footprint for each program, were they loaded on one device in this order: a weight
    # that they share counts for the first. Allocates nothing and needs no device. Raises
    # ConfigError for a shape that the backend cannot run.
    size: Callable[[Sequence[Program], Settings], list[Footprint]]
    open: Callable[[Settings], Device]
    # Whether the device has memory of its own, rather than sharing the host's.
    discrete: bool = attrs.field(default=False, kw_only=True)
    # How much of a memory of so many bytes a model may take.
    usable_bytes: Callable[[int], int] = attrs.field(default=lambda total: total, kw_only=True)
    # The MatMul, FeedForward and Experts ops of a model that core should place on the host.
    leaves_to_host: Callable[[Graph, Settings], Collection[Op]] = attrs.field(
        default=lambda graph, settings: (), kw_only=True
    )
