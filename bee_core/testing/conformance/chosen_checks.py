"""The few checks that cover one program's kernels, for a backend that checks itself at load."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import numpy as np

from ...contracts import ops
from ...contracts.program import Encoding, Program
from ...models.rope import make_rope
from ...planning import CacheLayout
from . import kernel_checks, needs_checks, op_checks, state_checks
from .graphs import attention_graphs, random_inputs, run_random, uniform
from .subject import Subject, blank, chain
from .tolerances import expect_identical

Named = tuple[str, Callable[[Subject], None]]
# The check of each need that has arithmetic of its own.
_NEEDS = {
    "Norm.residual": "ops/norm-residual",
    "Mlp.clamped_swiglu": "experts/biased-F16",
    "Experts.biases": "experts/biased-F16",
    "Experts.sigmoid": "experts/sigmoid-F16",
    "Experts.expert_scales": "experts/sigmoid-F16",
    "StoreKeys.value_norm": "attention/value-norm",
    "Attention.sink_logits": "attention/sink-logits",
    "Attention.position_scale": "attention/position-scale",
}


def checks(subject: Subject, program: Program) -> Iterator[Named]:
    """With repeats. Head sizes and codecs are the program's, and other sizes the check's own."""
    yield "ops/rms-norm", partial(op_checks.norm, centred=False)
    yield "ops/layer-norm", partial(op_checks.norm, centred=True)
    yield "ops/embeddings-and-select", op_checks.embeddings_and_select
    named = dict(needs_checks.checks(subject))
    for op in program.ops():
        yield from _op_checks(op)
        yield from ((_NEEDS[need], named[_NEEDS[need]]) for need in op.needs() & _NEEDS.keys())
    layout = CacheLayout(program)
    for group in layout.groups:
        size, keys, values = group.head_dim, group.keys, group.values
        yield f"attention/heads-of-{size}", partial(_attention, head_dim=size)
        if keys and values:
            pages = partial(_pages, keys=keys, values=values, head_dim=size)
            yield f"pages/{keys.codec}-{values.codec}-{size}", pages
    for sizes in map(attrs.astuple, set(layout.recurrent)):
        name = "-".join(map(str, sizes))
        yield f"delta-rule/{name}", partial(state_checks.delta_rule, sizes=sizes)


def _op_checks(op: ops.Op) -> Iterator[Named]:
    if isinstance(op, ops.Embed | ops.MatMul | ops.FeedForward | ops.Experts):
        for type in sorted({each.type for each in op.weights() if len(each.shape) > 1}):
            yield f"weights/{type}", partial(op_checks.weight_type, type=type)
    if isinstance(op, ops.FeedForward):
        name: Any = op.mlp.activation
        yield (
            f"ops/{name}",
            partial(op_checks.feed_forward, type="F16", activation=name, gated=True),
        )
    if isinstance(op, ops.Experts):
        yield "experts/F16", partial(op_checks.experts, type="F16", count=8, top_k=3, shared=True)
    if isinstance(op, ops.HadamardTransform):
        yield (
            f"ops/hadamard-{op.size}",
            partial(needs_checks.hadamard, size=op.size, reordered=True),
        )
    if isinstance(op, ops.Convolve):
        yield "ops/convolve", needs_checks.convolve
    if isinstance(op, ops.Elementwise):
        yield f"elementwise/{op.function}", partial(needs_checks.elementwise, function=op.function)


def _attention(subject: Subject, head_dim: int) -> None:
    gains = uniform(np.random.default_rng(0), 0.5, 1.5, head_dim)
    fields = {"rope": make_rope(head_dim // 2, 1e4), "query_norm": gains, "key_norm": gains}
    state_checks.attention(subject, head_dim=head_dim, gated=True, **fields)


def _pages(subject: Subject, keys: Encoding, values: Encoding, head_dim: int) -> None:
    """Each size of query tile may be a compilation of its own, and all must give the same bits."""
    kernel_checks.attention(subject, keys, values, head_dim)
    rng = np.random.default_rng(0)
    with subject.drive(attention_graphs(4, 1, head_dim), keys=keys, values=values) as driver:
        run_random(driver, rng, blank(300), graph="store", role="prefill")
        inputs = random_inputs(driver, rng, 16)

        def draft(count: int) -> Any:
            some = {name: rows[:count] for name, rows in inputs.items()}
            return driver.run(blank(count, parents=chain(count)), inputs=some).result

        whole = draft(16)
        for count in (1, 4):
            expect_identical(draft(count), whole[:count], f"{count} rows against 16")
