"""The ops that keep no state and multiply by no matrix."""

import numpy as np

from bee_core.contracts import ops
from bee_core.contracts.errors import ConfigError
from bee_core.contracts.weights import Weight

from ..gpu import Buffer, groups
from ..sources import Library
from .context import Matrix, Pass

LIBRARY = Library("rowwise.metal")
THREADS, GROUP_COLUMNS = 128, 1024
ACTIVATIONS = ("", "silu", "gelu", "gelu_tanh", "clamped gate", "clamped up")
OPERATIONS = ("multiply", "add", "minimum", "maximum", "soft_cap")
LARGEST_HADAMARD = 4096  # It must fit threadgroup memory.
CUSTOM_INPUTS = 4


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
        "has_residual": op.residual is not None,
        "epsilon": float(op.epsilon),
    }
    library = Library("norm.metal", (("QUADS", int(x.width % 4 == 0)),))
    work.launch(
        *(library, "norm_rows", (x.rows,), THREADS, arguments),
        x=x,
        gains=work.weights.vector(op.weight),
        biases=work.weights.vector(op.bias),
        residual=work.find(op.residual),
        out=work.define(op.out, x.rows),
    )


def tap(work: Pass, op: ops.Tap) -> None:
    x = work.values[op.x]
    work.taps = work.scratch("taps", x.rows, work.graph.tap_width)
    copy(work, x, work.taps, out_column=work.tapped)
    work.tapped += x.width


def select(work: Pass, op: ops.Select) -> None:
    copy(work, work.values[op.x], work.define(op.out, work.shape.wanted), picks=True)


def copy(
    work: Pass, x: Matrix, out: Matrix, x_column: int = 0, out_column: int = 0, picks: bool = False
) -> None:
    width = min(x.width - x_column, out.width - out_column)
    arguments = {"width": width, "x_width": x.width, "x_column": x_column}
    arguments |= {"out_width": out.width, "out_column": out_column, "picks": picks}
    grid, wanted = (out.rows, groups(width, GROUP_COLUMNS)), work.tables.wanted
    work.launch(LIBRARY, "copy_rows", grid, THREADS, arguments, x=x, wanted=wanted, out=out)


def elementwise(work: Pass, op: ops.Elementwise) -> None:
    x = work.values[op.x]
    out = work.define(op.out, x.rows)
    if op.function in ("slice", "concatenate"):
        copy(work, x, out, x_column=op.start)
        if op.function == "concatenate":
            assert isinstance(op.y, ops.Value)
            copy(work, work.values[op.y], out, out_column=x.width)
        return
    y, row_step, column_step = _operand(work, op.y)
    activates = op.function in ACTIVATIONS
    arguments = {
        "width": x.width,
        "activation": ACTIVATIONS.index(op.function if activates else ""),
        "operation": OPERATIONS.index("multiply" if activates else op.function),
        "y_row_step": row_step,
        "y_column_step": column_step,
    }
    grid = x.rows, groups(x.width, GROUP_COLUMNS)
    work.launch(LIBRARY, "combine", grid, THREADS, arguments, x=x, y=y, out=out)


def _operand(work: Pass, y: ops.Value | Weight | float) -> tuple[Buffer | None, int, int]:
    """With the floats from one row to the next, and from one column to the next."""
    if isinstance(y, ops.Value):
        return work.values[y].buffer, y.width, 1
    if isinstance(y, Weight):
        return work.weights.vector(y), 0, int(y.columns > 1)
    return work.resources.scratch.constant(("number", y), np.array([float(y)])), 0, 0


def hadamard(work: Pass, op: ops.HadamardTransform) -> None:
    if op.size > LARGEST_HADAMARD:
        raise ConfigError(
            f"The Metal backend rotates at most {LARGEST_HADAMARD} columns together, and this "
            f"model rotates {op.size}. Use --backend cpu."
        )
    x, library = work.values[op.x], Library("hadamard.metal", (("SIZE", op.size),))
    work.launch(
        *(library, "hadamard", (x.rows, x.width // op.size), THREADS),
        {"width": x.width, "has_order": op.order is not None},
        x=x,
        order=work.constant(op.order),
        signs_before=work.constant(op.signs_before),
        signs_after=work.constant(op.signs_after),
        out=work.define(op.out, x.rows),
    )


def convolve(work: Pass, op: ops.Convolve) -> None:
    x, residual = work.values[op.x], work.find(op.residual)
    sizes = {"width": x.width, "taps": op.base.rows, "group_size": op.size}
    work.launch(
        *(Library("convolve.metal"), "convolve_rows", (x.rows, groups(x.width, THREADS)), THREADS),
        sizes | {"has_residual": residual is not None},
        x=x,
        fixed_taps=work.weights.vector(op.base),
        dynamic_taps=work.values[op.dynamic],
        residual=residual,
        rows=work.tables.rows,
        out=work.define(op.out, x.rows),
    )


def custom(work: Pass, op: ops.Custom) -> None:
    source, inputs = op.kernels.get("metal"), [work.values[value] for value in op.inputs]
    if not isinstance(source, str) or not 0 < len(inputs) <= CUSTOM_INPUTS:
        raise ConfigError(
            f"To run on Metal, the op {op.name} needs a source fragment and 1 to {CUSTOM_INPUTS} "
            "inputs. Use --backend cpu."
        )
    widths = ((f"WIDTH_{number}", x.width) for number, x in enumerate(inputs))
    constants = (("INPUTS", len(inputs)), ("WIDTH", op.out.width), *widths)
    library = Library("custom.metal", constants, fragments=(("op_fragment", source),))
    bound = {f"x{n}": inputs[n] if n < len(inputs) else None for n in range(CUSTOM_INPUTS)}
    out = work.define(op.out, inputs[0].rows)
    work.launch(library, "custom_op", (out.rows,), 32, {"unused": 0}, **bound, out=out)


def offload(work: Pass, op: ops.Offload) -> None:
    rows = work.values[op.inputs[0]].rows
    for value in op.out:
        work.define(value, rows)
    if rows:
        work.steps.append(op)
