"""The sizes of repacked weights, as kernels/formats.cuh and kernels/tiles.cuh lay them out."""

from typing import NamedTuple

from bee_core.contracts.weights import Weight

BLOCK_COLUMNS = 256
TILE_ROWS = 16
ROW_MULTIPLE = 2 * TILE_ROWS  # A block of the matmul may take two tiles.


class Format(NamedTuple):
    words: int  # Of one lane's strip of one row.
    header: int = 0  # Bytes for a row's block, beside its four strips.
    pieces: int = 8  # Eight values each, in a strip.
    has_grid: bool = False

    @property
    def step_bytes(self) -> int:
        return TILE_ROWS * (16 * self.words + self.header)


FORMATS = {
    "F32": Format(16, pieces=4),
    "F16": Format(16, pieces=4),
    "BF16": Format(16, pieces=4),
    "Q4_0": Format(9),
    "Q4_1": Format(10),
    "Q5_0": Format(11),
    "Q5_1": Format(12),
    "Q8_0": Format(17),
    "Q2_K": Format(5, header=4),
    "Q3_K": Format(7),
    "Q4_K": Format(9),
    "Q5_K": Format(11),
    "Q6_K": Format(13, header=2),
    "IQ2_XXS": Format(4, header=2, has_grid=True),
    "IQ2_XS": Format(5, has_grid=True),
    "IQ2_S": Format(5, header=2, has_grid=True),
    "IQ3_XXS": Format(6, header=2, has_grid=True),
    "IQ3_S": Format(7, has_grid=True),
    "IQ4_NL": Format(9),
    "IQ4_XS": Format(9),
    "MXFP4": Format(9),
    "PQ2_0": Format(4, header=4),
    "PTQ1_0": Format(3, header=8),
}


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return blocks(count, multiple) * multiple


class Tiling(NamedTuple):
    """One matrix, or each of a bank of experts."""

    rows: int  # With padding, as are the columns.
    columns: int
    steps: int  # In one tile.
    tile_bytes: int

    @classmethod
    def of(cls, weight: Weight) -> "Tiling":
        form = FORMATS[weight.type]
        columns = round_up(weight.columns, BLOCK_COLUMNS)
        steps = columns // (32 * form.pieces)
        return cls(round_up(outputs(weight), ROW_MULTIPLE), columns, steps, steps * form.step_bytes)

    @property
    def tiles(self) -> int:
        return self.rows // TILE_ROWS

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_bytes


def outputs(weight: Weight) -> int:
    """The rows of a matrix, or of one expert."""
    return weight.shape[-2] if len(weight.shape) > 1 else 1
