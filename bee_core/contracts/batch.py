"""One forward pass: rows from several sequences going in, and results coming out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import ArrayLike

from .arrays import Floats, Ints

SHARED_PROMPT_ROWS = 512  # The most prompt tokens in a decode batch; see Segment.prompt.


class Top(NamedTuple):
    """Each row's k largest values, largest first, ties to the lower column."""

    ids: Ints  # [rows, k]
    values: Floats  # [rows, k]
    log_total: Floats | None  # [rows]: log(sum(exp(row))), if asked for.


class Rows(Protocol):
    """A float32 matrix that stays on its device until asked for.

    It is valid until the next `forward` of the runner that made it.
    """

    def __len__(self) -> int: ...

    def take(self, rows: Sequence[int]) -> Rows: ...

    def numpy(self) -> Floats:
        """The values on the host. Copy them to change them or to keep them."""

    def top(self, k: int, log_total: bool = False) -> Top: ...


class DrawingRows(Rows, Protocol):
    """Rows that are slow to fetch may offer this too."""

    def draw(
        self, row: int, bias: tuple[Ints, Floats], temperature: float, point: float
    ) -> tuple[int, float]:
        """A token from the softmax of a row, after adding `bias` to its distinct tokens.

        It depends on the arguments alone; `point` is uniform in [0, 1). With it comes the
        probability, at temperature 1, of the tokens that `top` ranks before it. NaN gives up.
        """


@attrs.define(eq=False)
class Segment:
    """Consecutive rows of a batch that belong to one sequence.

    Without `parents` the rows are a chain known to be accepted, and commit as they run. With
    them they are a draft tree, which changes no committed state until `Runner.commit`.
    A row's cache index is `start` plus its depth.
    """

    slot: int
    start: int  # Tokens committed so far. 0 begins a new sequence and clears the slot.
    count: int
    # Index within the segment, -1 for row 0 alone. A parent comes before its children.
    parents: Ints | None = None
    # The id of each of the sequence's pages, up to the last that `seal` touches.
    pages: Ints | None = None
    # Encoding to do in this pass, before any row reads the page: unit u is cache layer
    # u % layers of page u // layers. A page may be completed by this segment's committed rows,
    # never by draft rows. The window still holds every page from `seal.start` on.
    seal: range = range(0)
    # Part of a prompt in a decode batch, for a backend with SHARED_PREFILL. Such segments come
    # last, have no parents, and together hold at most SHARED_PROMPT_ROWS and `prefill_rows` rows.
    # The batch stays within `Limits.rows`.
    # Their results depend neither on the rest of the batch nor on where the prompt is cut.
    prompt: bool = attrs.field(default=False, kw_only=True)

    def pages_to_seal(self, layer: int, layers: int) -> range:
        def pages_before(unit: int) -> int:
            return (unit - layer + layers - 1) // layers

        return range(pages_before(self.seal.start), pages_before(self.seal.stop))


@attrs.define(eq=False)
class Batch:
    """Decoding is batch-invariant: a row's results, bit for bit, depend only on its own past.

    A prefill batch has one segment, without parents. A backend may give it other kernels,
    chosen by the role and never by the number of rows.
    """

    role: Literal["prefill", "decode"]
    segments: Sequence[Segment]
    tokens: Ints  # [rows]; unused by a graph without an Embed op.
    coordinates: Ints  # [rows, 3] for RoPE: time, height, width. All equal for text.
    wanted: Ints  # Ascending rows for the Select op to keep.
    graph: str = "main"
    embeddings: Floats | None = None  # One row for each token of -1, in order.
    inputs: Mapping[str, Rows] = attrs.field(factory=dict)  # Maybe from another device.
    # Runs the stage that an Offload op names. What it returns is valid until it is called again.
    offload: Callable[[str, Sequence[Floats]], Sequence[Floats]] | None = attrs.field(
        default=None, kw_only=True
    )


def text_coordinates(positions: ArrayLike) -> Ints:
    """`Batch.coordinates` for text at these positions."""
    return np.asarray(positions, np.int32)[:, None].repeat(3, 1)


class Output(NamedTuple):
    result: Rows | None  # A language model's logits, for the wanted rows.
    taps: Rows | None  # For every row.
