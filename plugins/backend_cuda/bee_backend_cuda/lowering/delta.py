"""The gated delta rule, and its replay along an accepted path."""

from collections.abc import Iterator

from bee_core.contracts import ops

from ..formats import round_up
from ..launches import Buffer, Launch, Pointer, Work
from ..state import RECURRENCE_THREADS, RecurrentStates
from .context import Pass


def delta_rule(step: Pass, op: ops.DeltaRule) -> Iterator[Work]:
    recurrent, lists, floats = step.resources.recurrent, step.resources.tables, step.weights.floats
    assert recurrent is not None
    tape = recurrent.tape.at(op.layer * recurrent.tape_rows * recurrent.tape_row_bytes)
    if step.shape.prefill:  # Nothing is replayed, so the tape need not outlive the op.
        tape = step.temporary(step.rows * recurrent.tape_row_bytes)
    gates = (step.floats(op.alpha), step.floats(op.beta), floats(op.alpha_bias), floats(op.decay))
    inputs = (lists, step.table("rows"), step.floats(op.qkv), floats(op.convolution), gates)
    yield Launch(
        recurrent.module,
        "convolve",
        (step.rows, 2 * op.key_heads + op.value_heads),
        round_up(max(op.key_dim, op.value_dim), 32),
        (*inputs, recurrent.states, tape, op.layer),
    )
    raw = step.temporary_floats(recurrent.columns)
    layers = range(op.layer, op.layer + 1)
    yield _recur(recurrent, lists, step.table("walks"), step.shape.walks, tape, raw, layers)
    yield Launch(
        recurrent.module,
        "gated_norm",
        (step.rows, op.value_heads),
        round_up(op.value_dim, 32),
        (raw, step.floats(op.z), floats(op.norm), step.sink(op.out), float(op.epsilon)),
    )


def replay(recurrent: RecurrentStates, tables: Buffer, walks: int) -> Launch:
    return _recur(recurrent, tables, tables, walks, recurrent.tape, None, range(recurrent.layers))


def _recur(
    recurrent: RecurrentStates,
    lists: Buffer,
    walks: Pointer,
    count: int,
    tape: Pointer,
    out: Pointer | None,
    layers: range,
) -> Launch:
    grid = (recurrent.blocks, count, len(layers))
    arguments = (lists, walks, tape, recurrent.states, out, layers.start, recurrent.tape_rows)
    return Launch(recurrent.module, "recur", grid, RECURRENCE_THREADS, arguments)
