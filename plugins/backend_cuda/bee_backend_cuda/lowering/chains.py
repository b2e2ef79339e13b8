"""Row-wise ops as stages of kernels/rowwise.cu. Those that follow each other share a launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..formats import blocks, round_up
from ..launches import HostWork, Launch, Module, Pointer, Work
from ..varying import Size
from .context import Sink
from .lookahead import NO_LOOKAHEAD

THREADS, MOST_THREADS, PER_THREAD = 128, 1024, 8
MOST_STAGES = 4
NORMS = ("RMS_NORM", "LAYER_NORM")


class Source(NamedTuple):
    """As in the kernel, like all of `Stage` but its kind."""

    x: Pointer
    order: Pointer | None = None
    second: Pointer | None = None
    choices: Pointer | None = None
    pitch: int = 0
    columns: int = 0


class Stage(NamedTuple):
    kind: str
    other: Pointer | None = None
    vector: Pointer | None = None
    second: Pointer | None = None
    out: Sink = Sink()
    number: float = 0.0
    size: int = 0
    guesses: Pointer | None = None


class Chain(NamedTuple):
    source: Source
    stages: tuple[Stage, ...]
    rows: Size
    width: int
    reads: str = "ROWS"  # Or COLUMNS, or EXPERTS, of which a row has `choices`.
    choices: int = 0

    @classmethod
    def of(cls, x: Pointer, rows: Size, width: int, *stages: Stage) -> Chain:
        return cls(Source(x, pitch=width), stages, rows, width)

    def continues(self, earlier: Chain) -> bool:
        """Whether this one can go on from the values that `earlier` ends with in its registers."""
        held: list[Pointer | None] = [earlier.source.x] if earlier._reads_plainly() else []
        for stage in earlier.stages:
            held = [*(held if stage.kind == "COPY" else ()), stage.out.floats]
        written = {stage.out.floats for stage in earlier.stages} - {None}
        return (
            self._reads_plainly()
            and self.source.x in held
            and (self.rows, self.width) == (earlier.rows, earlier.width)
            and len(earlier.stages) + len(self.stages) <= MOST_STAGES
            # The kernel reads every operand before its first stage.
            and not any(stage.other in written for stage in self.stages)
            # A later stage may write over the source, of which other threads would still read.
            and earlier.source.order is None
        )

    def launch(self) -> Launch:
        together = max(self._columns_together(stage) for stage in self.stages)
        threads = max(THREADS, round_up(blocks(together, PER_THREAD), 32))
        stages = self.stages + (Stage("NO_STAGE"),) * (MOST_STAGES - len(self.stages))
        kinds = {f"STAGE_{number}": stage.kind for number, stage in enumerate(stages)}
        module = Module.of(
            "rowwise.cu", SOURCE=self.reads, CHOICES=self.choices, THREADS=threads, **kinds
        )
        job = (self.source, *(stage[1:] for stage in stages), self.width)
        grid = (self.rows, blocks(self.width, PER_THREAD * threads))
        rotates = "HADAMARD" in kinds.values()
        shared_bytes = 4 * PER_THREAD * threads if rotates else 0
        return Launch(
            module, "row_ops", grid, threads, (job, NO_LOOKAHEAD), shared_bytes, idle=True
        )

    def _reads_plainly(self) -> bool:
        return self.reads == "ROWS" and self.source == Source(self.source.x, pitch=self.width)

    def _columns_together(self, stage: Stage) -> int:
        """That one block must hold."""
        return self.width if stage.kind in NORMS else stage.size if stage.kind == "HADAMARD" else 0


def fuse(work: Iterable[Work | Chain | HostWork]) -> Iterator[Work | HostWork]:
    joined: list[Work | Chain | HostWork] = []
    for each in work:
        last = joined[-1] if joined else None
        if isinstance(each, Chain) and isinstance(last, Chain) and each.continues(last):
            joined[-1] = last._replace(stages=last.stages + each.stages)
        else:
            joined.append(each)
    return (each.launch() if isinstance(each, Chain) else each for each in joined)
