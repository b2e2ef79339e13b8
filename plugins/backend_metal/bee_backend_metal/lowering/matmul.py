"""Matmuls and the embedding lookup. The role picks the kernel, never the row count."""

from __future__ import annotations

from typing import NamedTuple

from bee_core.contracts import ops
from bee_core.contracts.errors import ConfigError

from ..gpu import Buffer, groups
from ..sources import Library
from ..weights import PIECE, expert_rows, pieces, row_bytes
from .context import Matrix, Pass
from .rowwise import ACTIVATIONS, copy

ADD, MULTIPLY = 1, 2
THREADS = 128
TILE_ROWS, TILE_OUTPUTS, MATVEC_OUTPUTS = 32, 64, 16
# The rows that decoding's two kernels are compiled for. Each keeps one arithmetic throughout.
SCALAR_ROWS, MATRIX_ROWS = (1, 2, 4), (8, 16)


class Routes(NamedTuple):
    """Which expert each row goes to: a list when decoding, and tiles in prefill."""

    buffer: Buffer
    tiles: int
    fan: int  # Rows for each input row.


def multiply(
    work: Pass,
    linear: ops.Linear,
    x: Matrix,
    out: Matrix,
    *,
    activation: str = "",
    plus: Matrix | None = None,
    times: Matrix | None = None,
    routes: Routes | None = None,
    exact: bool = False,
) -> None:
    """With `exact`, prefill too keeps the operands in float32."""
    weight = linear.weight
    if x.width % PIECE:  # Nothing else writes this buffer, so its padding stays zero.
        padded = work.scratch(("padded", x.width), x.rows, PIECE * pieces(weight))
        copy(work, x, padded)
        x = padded
    if work.shape.prefill and not exact:
        library, kernel = Library("matmul.metal", (), weight.type), "matmul"
        tile_rows, tile_outputs = TILE_ROWS, TILE_OUTPUTS
    else:
        on_matrices = weight.type in work.resources.on_matrices and not routes
        kernel, sizes = ("matvec_matrix", MATRIX_ROWS) if on_matrices else ("matvec", SCALAR_ROWS)
        enough = (rows for rows in sizes if routes or rows >= out.rows)
        tile_rows, tile_outputs = next(enough, sizes[-1]), MATVEC_OUTPUTS
        library = Library(f"{kernel}.metal", (("ROWS", tile_rows),), weight.type)
    grid = routes.tiles if routes else groups(out.rows, tile_rows), groups(out.width, tile_outputs)
    arguments = {
        "rows": out.rows,
        "outputs": out.width,
        "pieces": pieces(weight),
        "row_bytes": row_bytes(weight),
        "expert_rows": expert_rows(weight),
        "has_biases": linear.bias is not None,
        "activation": ACTIVATIONS.index(activation),
        "join": ADD if plus else MULTIPLY if times else 0,
        "fan": routes.fan if routes else 0,
    }
    work.launch(
        *(library, kernel, grid, THREADS, arguments),
        weights=work.weights.matrix(weight),
        x=x,
        biases=work.weights.vector(linear.bias),
        other=plus or times,
        routes=routes.buffer if routes else None,
        out=out,
    )


def mlp(
    work: Pass,
    layer: ops.Mlp,
    x: Matrix,
    out: Matrix,
    *,
    plus: Matrix | None = None,
    routes: Routes | None = None,
) -> None:
    hidden = work.scratch("hidden", out.rows, layer.down.weight.columns)
    if layer.gate:
        gate = work.scratch("gate", hidden.rows, hidden.width)
        clamped = layer.activation == "clamped_swiglu"
        of_gate, of_up = ("clamped gate", "clamped up") if clamped else (layer.activation, "")
        multiply(work, layer.gate, x, gate, activation=of_gate, routes=routes)
        multiply(work, layer.up, x, hidden, activation=of_up, times=gate, routes=routes)
    else:
        multiply(work, layer.up, x, hidden, activation=layer.activation, routes=routes)
    multiply(work, layer.down, hidden, out, plus=plus, routes=routes and routes._replace(fan=1))


def project(work: Pass, op: ops.MatMul) -> None:
    x = work.values[op.x]
    for linear, out in zip(op.linears, op.out, strict=True):
        multiply(work, linear, x, work.define(out, x.rows), plus=work.find(op.residual))


def feed_forward(work: Pass, op: ops.FeedForward) -> None:
    x = work.values[op.x]
    mlp(work, op.mlp, x, work.define(op.out, x.rows), plus=work.find(op.residual))


def embed(work: Pass, op: ops.Embed) -> None:
    if op.table.columns % PIECE:
        raise ConfigError(
            f"The Metal backend needs embeddings a multiple of {PIECE} wide, and this model's are "
            f"{op.table.columns}. Use --backend cpu."
        )
    rows, number = work.shape.rows, len(work.lookups)
    entries = work.scratch(("entries", number), rows, groups(row_bytes(op.table), 4)).buffer
    out = work.values[op.out] = work.scratch(("embedded", number), rows, op.out.width)
    tokens = work.scratch(("tokens", number), rows, 1).buffer
    work.lookups[op] = entries, tokens, out
    work.launch(
        *(Library("matmul.metal", (), op.table.type), "embed", (rows,), THREADS),
        {"pieces": pieces(op.table), "row_bytes": row_bytes(op.table)},
        entries=entries,
        tokens=tokens,
        out=out,
    )
