"""The memory that a blueprint will take at full context, and whether that fits."""

from __future__ import annotations

import math

import attrs

from ..contracts.backend import Backend, Footprint, Memory
from ..contracts.ops import Experts
from ..contracts.options import Settings
from ..plugins import negotiation
from . import host_memory
from .blueprint import Blueprint
from .placement import can_stream

MIB = 1 << 20
# The interpreter with its libraries, and the tokenizer's tables, as measured on Linux.
PROCESS_BYTES = 52 * MIB
BYTES_PER_VOCABULARY_ENTRY = 200
# A server's libraries and the requests that it is reading, and its grammars' index of the tokens.
SERVER_BYTES, SERVER_BYTES_PER_VOCABULARY_ENTRY = 128 * MIB, 500
# A request's tokens, keys and coordinates, and the strategies' indexes over them.
BYTES_PER_CONTEXT_TOKEN = 64
# Weights read in place need not all be resident, but with less than this share they thrash.
PAGEABLE_SHARE = 0.2
MOST_SPARED_FOR_CHECKPOINTS = 8192 * MIB

ITEMS = ("weights", "kv_cache", "recurrent_state", "drafter", "vision", "checkpoints", "scratch")


@attrs.frozen
class Room:
    """Bytes that a run may take."""

    host: float
    device: float = math.inf
    machine: float = math.inf  # All of the host's memory, free or not.

    @classmethod
    def here(cls, backend: Backend, settings: Settings) -> Room:
        probe = negotiation.require_available(backend, settings)
        host, machine = host_memory.available_bytes(), host_memory.total_bytes()
        if backend.discrete:
            return cls(host, probe.free_bytes, machine).capped(settings)
        device = probe.free_bytes or backend.usable_bytes(machine)
        return cls(host, device, machine).capped(settings)

    @classmethod
    def elsewhere(cls, backend: Backend, total: int) -> Room:
        """On a machine, or a card, with `total` bytes."""
        if backend.discrete:
            return cls(math.inf, backend.usable_bytes(total))
        return cls(host_memory.beside_the_system(total), backend.usable_bytes(total), total)

    def capped(self, settings: Settings) -> Room:
        host, device = (settings[name] or math.inf for name in ("max_memory", "max_device_memory"))
        return Room(min(self.host, host), min(self.device, device), self.machine)


@attrs.frozen
class MemoryPlan:
    """`items`, `total` and `fits` are public, and so is each item under its own name."""

    weights: Memory
    kv_cache: Memory
    recurrent_state: Memory
    drafter: Memory
    vision: Memory
    scratch: Memory
    checkpoint_count: int
    checkpoint_bytes: int  # Of each.
    pageable: int  # The part of the host's weights that the system may page out.
    shared: bool  # The device's bytes come out of the host's memory too.
    room: Room
    notes: tuple[str, ...]
    experts_in_place: bool = False  # The host has no room to pack those that a card streams.

    @classmethod
    def of(cls, blueprint: Blueprint, room: Room) -> MemoryPlan:
        sizes = _footprints(blueprint)
        model, drafter, vision = (sizes[role] for role in ("model", "drafter", "vision"))
        every = model + drafter + vision
        sources, limits, settings = blueprint.sources, blueprint.limits, blueprint.settings
        overhead = PROCESS_BYTES + BYTES_PER_VOCABULARY_ENTRY * len(sources.vocabulary)
        overhead += BYTES_PER_CONTEXT_TOKEN * limits.context * limits.slots
        if settings.get("serve"):
            overhead += SERVER_BYTES + SERVER_BYTES_PER_VOCABULARY_ENTRY * len(sources.vocabulary)
        pixels = Memory(sources.media.host_bytes if sources.media else 0)
        most = settings["ctx_checkpoints"] * limits.slots
        least = cls(
            weights=sum((size.weights for size in model), Memory()),
            kv_cache=sum((size.kv_cache for size in model), Memory()),
            recurrent_state=sum((size.recurrent_state for size in model), Memory()),
            drafter=sum((size.total for size in drafter), Memory()),
            vision=sum((size.total for size in vision), pixels),
            scratch=sum((size.scratch for size in model), Memory(overhead)),
            checkpoint_count=min(limits.slots, most),
            checkpoint_bytes=max(1, sum(size.snapshot for size in model + drafter)),
            pageable=sum(size.pageable for size in every),
            shared=not blueprint.backend.discrete,
            room=room,
            notes=tuple(dict.fromkeys(note for size in every for note in size.notes)),
        )
        least = least._with_streaming(blueprint)
        allowed = settings["cache_ram"] * MIB
        if allowed < 0:  # Half of what is left: pageable weights and other programs want some too.
            left = max(room.host - least.host_bytes - settings["fit_target"] * MIB, 0)
            allowed = int(min(left / 2, MOST_SPARED_FOR_CHECKPOINTS))
        count = min(most, max(limits.slots, allowed // least.checkpoint_bytes))
        return attrs.evolve(least, checkpoint_count=count)

    def _with_streaming(self, blueprint: Blueprint) -> MemoryPlan:
        """A card streams weights from the file's pages, beside any copy that the CPU has packed."""
        if not can_stream(blueprint.backend):
            return self
        dense = experts = 0
        for stage in blueprint.stages:
            for op in stage.program.ops() if stage.role == "offloaded" else ():
                nbytes = sum(weight.nbytes for weight in op.weights() if weight.storage.mapped)
                experts += nbytes if isinstance(op, Experts) else 0
                dense += 0 if isinstance(op, Experts) else nbytes
        spare = blueprint.settings["fit_target"] * MIB
        roomy = self.host_bytes + dense + experts + spare <= self.room.host < math.inf
        packs = roomy and blueprint.settings.get("repack", False)
        return attrs.evolve(
            self,
            weights=self.weights + Memory(dense + (experts if packs else 0)),
            pageable=self.pageable + dense,
            experts_in_place=bool(experts) and not packs,
        )

    @property
    def checkpoints(self) -> Memory:
        return Memory(self.checkpoint_count * self.checkpoint_bytes)

    def items(self) -> dict[str, Memory]:
        return {name: getattr(self, name) for name in ITEMS}

    @property
    def total(self) -> Memory:
        return sum(self.items().values(), Memory())

    @property
    def host_bytes(self) -> int:
        return self.total.total if self.shared else self.total.host

    @property
    def host_needed(self) -> int:
        return self.host_bytes - int(self.pageable * (1 - PAGEABLE_SHARE))

    @property
    def fits(self) -> bool:
        return self.leaves(0)

    def leaves(self, spare: int) -> bool:
        """Whether it fits with so many bytes free, on the host and on any device that it uses."""
        device = self.total.device and self.total.device + spare
        return self.host_needed + spare <= self.room.host and device <= self.room.device

    def shortfall(self) -> str:
        on_device = self.total.device > self.room.device
        needed = self.total.device if on_device else self.host_needed
        limit = self.room.device if on_device else self.room.host
        place = "GPU memory" if on_device else "memory"
        return f"This needs {size_text(needed)} of {place}, and there is {size_text(limit)}."


def size_text(nbytes: float) -> str:
    return f"{nbytes / (1024 * MIB):.2f} GiB" if nbytes >= 1024 * MIB else f"{nbytes / MIB:.1f} MiB"


def _footprints(blueprint: Blueprint) -> dict[str, list[Footprint]]:
    """By role. Programs of one backend are sized together, as they may share weights."""
    sizes: dict[str, list[Footprint]] = {"model": [], "drafter": [], "vision": []}
    for backend in dict.fromkeys(part.backend for part in blueprint.parts):
        parts = [part for part in blueprint.parts if part.backend is backend]
        footprints = backend.size([part.program for part in parts], blueprint.settings)
        for part, footprint in zip(parts, footprints, strict=True):
            sizes[part.role].append(footprint)
    return sizes
