"""Routed experts. The device chooses and groups them, so nothing is read back."""

from collections.abc import Iterator

from bee_core import ConfigError
from bee_core.contracts import ops
from bee_core.contracts.ops import Linear

from ..formats import blocks, outputs
from ..launches import Launch, Module, Work
from .context import Operand, Pass, Sink
from .matmul import activate, mlp, project
from .rowwise import THREADS
from .tile_kernel import MOST_ROW_TILES, Routing, tile_matmul

MOST_EXPERTS, MOST_CHOICES = 1024, 32
CHOICE_BYTES = 12


def experts(step: Pass, op: ops.Experts) -> Iterator[Work]:
    count, width, x = op.router.rows, op.out.width, step.operand(op.x)
    if count > MOST_EXPERTS or op.top_k > MOST_CHOICES:
        raise ConfigError(
            f"The CUDA backend routes to at most {MOST_CHOICES} of {MOST_EXPERTS} experts; this "
            f"model uses {op.top_k} of {count}. Use --backend cpu."
        )
    module = Module.of("experts.cu", EXPERTS=count, TOP_K=op.top_k)
    logits, shared_gate, shared = step.temporary_floats(count), None, None
    parts = [(Linear(op.router), Sink(Operand(), logits, count))]
    if op.shared_gate:
        shared_gate = step.temporary_floats(1)
        parts.append((Linear(op.shared_gate), Sink(Operand(), shared_gate, 1)))
    yield from project(step, x, parts)

    chosen = step.rows * op.top_k
    row_tiles = MOST_ROW_TILES if step.bulk else 1
    group_rows = 8 * row_tiles
    group_count = min(chosen, count + chosen // group_rows)
    choices = step.temporary(chosen * CHOICE_BYTES)
    groups = step.temporary(4 * group_count * (2 + group_rows))
    arguments = (logits, choices, groups, step.rows, group_rows, group_count)
    yield Launch(module, "route", (1,), 32 * min(max(step.rows, 8), 32), arguments)

    routing = Routing(groups, group_count, row_tiles, op.top_k, choices_per_input=op.top_k)
    hidden = step.temporary_operand(outputs(op.experts.up.weight), chosen)
    yield from activate(step, x, op.experts, hidden, routing)
    results = step.temporary(4 * chosen * width)
    down = (op.experts.down, Sink(Operand(), results, width))
    yield tile_matmul(step, hidden, [down], routing=routing._replace(choices_per_input=1))
    if op.shared:
        shared = step.temporary_floats(width)
        yield from mlp(step, x, op.shared, Sink(Operand(), shared, width))

    terms = (results, choices, shared, shared_gate, step.floats(op.residual))
    grid = (step.rows, blocks(width, THREADS))
    yield Launch(module, "mix_experts", grid, THREADS, (*terms, step.sink(op.out), width))
