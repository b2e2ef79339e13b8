"""Routed experts. A visit is one token at one of its experts."""

from bee_core.contracts import ops
from bee_core.contracts.errors import ConfigError

from ..gpu import groups
from ..sources import Library
from .context import Matrix, Pass
from .matmul import TILE_ROWS, Routes, mlp, multiply

LIBRARY = Library("experts.metal")
MOST_CHOSEN = 32  # A lane keeps each.


def experts(work: Pass, op: ops.Experts) -> None:
    x, residual = work.values[op.x], work.find(op.residual)
    out = work.define(op.out, x.rows)
    routes, shares = _route(work, op, work.values[op.router_x or op.x])
    visits = work.scratch("visits", x.rows * op.top_k, out.width)
    mlp(work, op.experts, x, visits, routes=routes)
    shared = gates = None
    if op.shared:
        shared = work.scratch("shared", x.rows, out.width)
        mlp(work, op.shared, x, shared)
    if op.shared_gate:
        gates = work.scratch("shared gates", x.rows, 1)
        multiply(work, ops.Linear(op.shared_gate), x, gates, exact=True)
    arguments = {
        "width": out.width,
        "top_k": op.top_k,
        "has_shared": shared is not None,
        "has_gate": gates is not None,
        "has_residual": residual is not None,
    }
    work.launch(
        *(LIBRARY, "blend", (x.rows, groups(out.width, 64)), 64, arguments),
        visits=visits,
        shares=shares,
        shared=shared,
        gates=gates,
        residual=residual,
        out=out,
    )


def _route(work: Pass, op: ops.Experts, x: Matrix) -> tuple[Routes, Matrix]:
    if op.top_k > MOST_CHOSEN:
        raise ConfigError(
            f"The Metal backend routes a token to at most {MOST_CHOSEN} experts, and this model "
            f"uses {op.top_k}. Use --metal-experts cpu."
        )
    assert not isinstance(op.router, ops.Value)
    count, visits = op.router.rows, x.rows * op.top_k
    logits = work.scratch("router", x.rows, count)
    routes, shares = (work.scratch(name, x.rows, op.top_k) for name in ("routes", "shares"))
    router = ops.Linear(op.router, op.router_bias)
    multiply(work, router, x, logits, exact=True)  # Rounding would change routes.
    rule = {
        "experts": count,
        "top_k": op.top_k,
        "sigmoid": op.sigmoid,
        "has_biases": op.selection_bias is not None,
        "has_scales": op.expert_scales is not None,
    }
    work.launch(
        *(LIBRARY, "route", (x.rows,), 32, rule),
        logits=logits,
        biases=work.weights.vector(op.selection_bias),
        scales=work.weights.vector(op.expert_scales),
        routes=routes,
        shares=shares,
    )
    if not work.shape.prefill:
        return Routes(routes.buffer, visits, op.top_k), shares
    tiles = work.scratch("tiles", visits // TILE_ROWS + min(count, visits), 2 + TILE_ROWS)
    arguments = {"experts": count, "visits": visits, "tiles": tiles.rows}
    work.launch(LIBRARY, "gather", (1,), 256, arguments, routes=routes, tiles=tiles)
    return Routes(tiles.buffer, tiles.rows, op.top_k), shares
