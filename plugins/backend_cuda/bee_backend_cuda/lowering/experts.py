"""Routed experts. The device chooses and groups them, so nothing is read back."""

from collections import defaultdict
from collections.abc import Iterator

from bee_core import ConfigError
from bee_core.contracts import ops
from bee_core.contracts.ops import Linear, Mlp

from ..formats import blocks, outputs
from ..launches import Launch, Module, Work
from ..varying import varying
from .chains import Chain, Source, Stage
from .context import Operand, Pass, Sink
from .matmul import activate, mlp, project
from .tile_kernel import MOST_ROW_TILES, Routing, tile_matmul

MOST_EXPERTS, MOST_CHOICES = 1024, 32
CHOICE_BYTES = 12


def experts(step: Pass, op: ops.Experts) -> Iterator[Work | Chain]:
    count, width, x = op.count, op.out.width, step.operand(op.x)
    if count > MOST_EXPERTS or op.top_k > MOST_CHOICES:
        raise ConfigError(
            f"The CUDA backend routes to at most {MOST_CHOICES} of {MOST_EXPERTS} experts; this "
            f"model uses {op.top_k} of {count}. Use --backend cpu."
        )
    shared_gate = None
    by_input: dict[ops.Value, list[tuple[Linear, Sink]]] = defaultdict(list)
    if isinstance(op.router, ops.Value):
        logits = step.floats(op.router)
    else:
        logits = step.temporary_floats(count)
        scoring = Linear(op.router, op.router_bias), Sink(Operand(), logits, count)
        by_input[op.router_x or op.x].append(scoring)
    if op.shared_gate:
        shared_gate = step.temporary_floats(1)
        by_input[op.x].append((Linear(op.shared_gate), Sink(Operand(), shared_gate, 1)))
    for value, parts in by_input.items():
        yield from project(step, step.operand(value), parts)

    # Where it can, the shared expert goes in the launches of the others.
    joins = op.shared is not None and not step.bulk and _alike(op.experts, op.shared)
    banks = [op.experts, op.shared] if op.shared and joins else [op.experts]
    per_row = op.top_k + (op.shared is not None)
    row_tiles = varying(_row_tiles, step.rows, op.top_k, count)
    group_count = varying(_group_count, step.rows, op.top_k, count, row_tiles, joins)
    choices = step.temporary(step.most_rows * per_row * CHOICE_BYTES)
    groups = step.temporary(
        4 * ((count + 1) * (2 + 8 * MOST_ROW_TILES) + 2 * per_row * step.most_rows)
    )
    vectors = map(step.weights.floats, (op.selection_bias, op.expert_scales, op.slots))
    sizes = (step.rows, 8 * row_tiles, group_count, joins)
    router = (logits, *vectors, shared_gate, choices, groups)
    module = Module.of(
        "experts.cu", EXPERTS=count, TOP_K=op.top_k, CHOICES=per_row, SIGMOID=int(op.sigmoid)
    )
    yield Launch(
        module,
        "route",
        (varying(_routing_blocks, step.rows), 1),
        varying(_routing_threads, step.rows),
        (router, *sizes),
    )

    routing = Routing(router, module.defines, group_count, row_tiles, count, per_row, per_row)
    hidden = step.temporary_operand(outputs(op.experts.up.weight), per_row)
    yield from activate(step, x, banks, hidden, routing)
    results = step.temporary_floats(width, per_row)
    downs = [(bank.down, Sink(Operand(), results, width)) for bank in banks]
    yield tile_matmul(
        step, hidden, downs, routing=routing._replace(choices_per_input=1, settled=True)
    )
    if op.shared and not joins:
        last_choices = Sink(Operand(), results.at(4 * op.top_k * width), per_row * width)
        yield from mlp(step, x, op.shared, last_choices)

    add = Stage("ADD", step.floats(op.residual), out=step.sink(op.out))
    yield Chain(Source(results, choices=choices), (add,), step.rows, width, "EXPERTS", per_row)


def _alike(routed: Mlp, shared: Mlp) -> bool:
    def form(bank: Mlp) -> tuple[object, ...]:
        one_type = bank.gate is not None and bank.gate.weight.type == bank.up.weight.type
        return one_type, bank.activation, outputs(bank.up.weight)

    return form(routed) == form(shared) == (True, *form(routed)[1:])


def _row_tiles(rows: int, top_k: int, experts: int) -> int:
    """Enough for the rows of a usual expert."""
    return (
        1 if rows * top_k <= 6 * experts else 2 if rows * top_k <= 14 * experts else MOST_ROW_TILES
    )


def _group_count(rows: int, top_k: int, experts: int, row_tiles: int, shared: bool) -> int:
    """The most that there can be."""
    routed = min(rows * top_k, experts + rows * top_k // (8 * row_tiles))
    return routed + blocks(rows, 8 * row_tiles) if shared else routed


def _routing_blocks(rows: int) -> int:
    """The matmul routes a lone row itself."""
    return int(rows > 1)


def _routing_threads(rows: int) -> int:
    return 32 * min(max(rows, 8), 32)
