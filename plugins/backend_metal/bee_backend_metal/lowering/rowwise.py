"""Inputs, norms and copies."""

from bee_core.contracts import ops

from ..sources import Library
from .context import Matrix, Pass

LIBRARY = Library("rowwise.metal")
THREADS = 128


def take_input(work: Pass, op: ops.Input) -> None:
    # A buffer of its own, since the host fills it before any other value is dead.
    rows = work.scratch(("input", len(work.inputs)), work.shape.rows, op.out.width)
    work.values[op.out] = work.inputs[op] = rows


def norm(work: Pass, op: ops.Norm) -> None:
    x = work.values[op.x]
    arguments = {
        "width": x.width,
        "centred": op.centred,
        "has_biases": op.bias is not None,
        "epsilon": float(op.epsilon),
    }
    work.launch(
        *(LIBRARY, "norm_rows", (x.rows,), THREADS, arguments),
        x=x,
        gains=work.weights.vector(op.weight),
        biases=work.weights.vector(op.bias),
        out=work.define(op.out, x.rows),
    )


def tap(work: Pass, op: ops.Tap) -> None:
    x = work.values[op.x]
    work.taps = work.scratch("taps", x.rows, work.graph.tap_width)
    copy(work, x, work.taps, column=work.tapped)
    work.tapped += x.width


def select(work: Pass, op: ops.Select) -> None:
    copy(work, work.values[op.x], work.define(op.out, work.shape.wanted), picks=True)


def copy(work: Pass, x: Matrix, out: Matrix, column: int = 0, picks: bool = False) -> None:
    arguments = {"width": x.width, "out_width": out.width, "out_column": column, "picks": picks}
    wanted = work.tables.wanted
    work.launch(LIBRARY, "copy_rows", (out.rows,), THREADS, arguments, x=x, wanted=wanted, out=out)
