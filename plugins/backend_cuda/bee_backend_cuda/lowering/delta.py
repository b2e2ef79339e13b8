"""The gated delta rule, and its replay along an accepted path."""

from collections.abc import Iterator

from bee_core.contracts import ops

from ..formats import round_up
from ..launches import Launch, Pointer, Work
from ..state import RECURRENCE_THREADS, RecurrentStates
from ..varying import SHAPE, Size
from .context import Pass
from .lookahead import NO_LOOKAHEAD


def delta_rule(step: Pass, op: ops.DeltaRule) -> Iterator[Work]:
    recurrent, floats = step.resources.recurrent, step.weights.floats
    lists, walks = step.table(SHAPE.part("lists")), SHAPE.part("walks")
    assert recurrent is not None
    tape = recurrent.tape.at(op.layer * recurrent.tape_rows * recurrent.tape_row_bytes)
    if step.prefill:  # Nothing is replayed, so the tape need not outlive the op.
        tape = step.temporary(step.most_rows * recurrent.tape_row_bytes)
    gates = (step.floats(op.alpha), step.floats(op.beta), floats(op.alpha_bias), floats(op.decay))
    inputs = (lists, step.resources.tables, step.floats(op.qkv), floats(op.convolution), gates)
    yield Launch(
        recurrent.module,
        "convolve",
        (step.rows, 2 * op.key_heads + op.value_heads),
        round_up(max(op.key_dim, op.value_dim), 32),
        (*inputs, recurrent.states, tape, op.layer, NO_LOOKAHEAD),
        idle=True,
    )
    raw = step.temporary_floats(op.out.width)
    layers = range(op.layer, op.layer + 1)
    yield _recur(recurrent, lists, step.table(walks), walks.part("entries"), tape, raw, layers)
    yield Launch(
        recurrent.module,
        "gated_norm",
        (step.rows, op.value_heads),
        round_up(op.value_dim, 32),
        (
            raw,
            step.floats(op.z),
            floats(op.norm),
            step.sink(op.out),
            float(op.epsilon),
            NO_LOOKAHEAD,
        ),
        idle=True,
    )


def replay(recurrent: RecurrentStates, lists: Pointer, walks: Pointer, count: int) -> Launch:
    return _recur(recurrent, lists, walks, count, recurrent.tape, None, range(recurrent.layers))


def _recur(
    recurrent: RecurrentStates,
    lists: Pointer,
    walks: Pointer,
    count: Size,
    tape: Pointer,
    out: Pointer | None,
    layers: range,
) -> Launch:
    grid = (recurrent.blocks, count, len(layers))
    arguments = (lists, walks, tape, recurrent.states, out, layers.start, recurrent.tape_rows)
    return Launch(recurrent.module, "recur", grid, RECURRENCE_THREADS, arguments)
