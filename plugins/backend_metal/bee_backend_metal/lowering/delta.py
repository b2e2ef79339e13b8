"""The gated delta rule, and its replay along an accepted path."""

from __future__ import annotations

from bee_core.contracts import ops

from ..gpu import Buffer, Launch
from ..resources import Resources
from .context import Pass


def delta_rule(work: Pass, op: ops.DeltaRule) -> None:
    recurrent, shape, tables = work.resources.recurrent, work.shape, work.tables
    assert recurrent
    # A draft's replay buffers must last until its commit. Prefill needs one layer's at a time.
    replay = work.scratch(
        ("replay", -1 if shape.prefill else op.layer), shape.rows, recurrent.replay_floats
    )
    arguments = {"epsilon": float(op.epsilon)}
    heads = 2 * op.key_heads + op.value_heads
    work.launch(
        *(recurrent.library, "convolve", (shape.rows, heads), 32, arguments),
        qkv=work.values[op.qkv],
        beta=work.values[op.beta],
        alpha=work.values[op.alpha],
        taps=work.weights.vector(op.convolution),
        decay=work.weights.vector(op.decay),
        alpha_bias=work.weights.vector(op.alpha_bias),
        states=recurrent.states(op.layer),
        segments=tables.segments,
        rows=tables.rows,
        lists=tables.lists,
        replay=replay,
    )
    answers = work.scratch("answers", shape.rows, recurrent.columns)
    work.steps.append(_recur(work.resources, op.layer, replay.buffer, shape.walks))
    work.launch(
        *(recurrent.library, "gate_heads", (shape.rows * op.value_heads,), 32, arguments),
        x=answers,
        z=work.values[op.z],
        gains=work.weights.vector(op.norm),
        out=work.define(op.out, shape.rows),
    )


def commit(resources: Resources, walks: int) -> list[Launch]:
    assert resources.recurrent
    return [
        _recur(resources, layer, resources.scratch.words(("replay", layer), 0), walks)
        for layer in range(resources.recurrent.layers)
    ]


def _recur(resources: Resources, layer: int, replay: Buffer, walks: int) -> Launch:
    recurrent, tables = resources.recurrent, resources.tables
    assert recurrent
    return Launch(
        *(recurrent.library, "recur", (recurrent.columns // 16, walks, 1), 64, {"epsilon": 0.0}),
        {
            "replay": replay,
            "walks": tables.walks,
            "lists": tables.lists,
            "states": recurrent.states(layer),
            "out": resources.scratch.words("answers", 0),
        },
    )
