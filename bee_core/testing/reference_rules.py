"""What a caller owes a runner. Native backends trust these rules, so the reference checks them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..contracts import ops
from ..contracts.batch import SHARED_PROMPT_ROWS, Batch, Segment
from ..contracts.program import CacheGroup, Limits, Program
from ..models.shapes import check_op


class ContractError(AssertionError):
    """The caller broke a rule of the contracts: a bug, never bad input."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ContractError(fault)


def depths(segment: Segment) -> list[int]:
    if segment.parents is None:
        return list(range(segment.count))
    found = [0]
    for parent in segment.parents[1:]:
        found.append(found[parent] + 1)
    return found


def check_program(program: Program) -> None:
    for name, graph in program.graphs.items():
        _check_graph(name, graph)
    for kind in (ops.StoreKeys, ops.DeltaRule):
        layers = {op.layer for op in program.ops() if isinstance(op, kind)}
        require(layers == set(range(len(layers))), f"layers {sorted(layers)} must count from 0")
    groups, count = program.cache_groups(), len(program.cache_layers())
    grouped = sorted(layer for group in groups for layer in group.layers)
    require(not groups or grouped == list(range(count)), "each layer needs one cache group")
    for group in groups:
        _check_group(group, [op for op in program.ops() if isinstance(op, ops.StoreKeys)])


def _check_group(group: CacheGroup, cache_ops: Sequence[ops.StoreKeys]) -> None:
    own = [op for op in cache_ops if op.layer in group.layers]
    shapes = {(op.kv_heads, op.head_dim) for op in own}
    require(len(shapes) == 1, f"cache layers differ in their KV heads: {shapes}")
    kv_heads, head_dim = shapes.pop()
    for encoding in (group.keys, group.values):
        require(encoding.format.head_dim == head_dim, f"{encoding.codec} has another head size")
    if group.key_scales is not None:
        needed = (len(group.layers), kv_heads, head_dim)
        require(group.key_scales.shape == needed, f"key scales must be {needed}")
    if group.sliding:
        windows = [op.window for op in own if isinstance(op, ops.Attention)]
        within = all(window and window <= group.sliding for window in windows)
        require(within, f"windows of {windows} look beyond a group that keeps {group.sliding}")


def _check_graph(name: str, graph: ops.Graph) -> None:
    written: set[ops.Value] = set()
    visible: set[ops.Value] = set()
    stored: set[int] = set()
    selected = False
    for op in graph.ops:
        check_op(op)
        where = f"{op.kind} in graph {name!r}"
        require(visible.issuperset(op.reads()), f"{where} reads a value that it cannot see")
        require(written.isdisjoint(op.writes()), f"{where} writes a value a second time")
        needs_all_rows = ops.StoreKeys | ops.DeltaRule | ops.Tap | ops.Select | ops.Embed
        require(not (selected and isinstance(op, needs_all_rows)), f"{where} follows Select")
        if isinstance(op, ops.Attention) and not op.store:
            require(op.layer in stored, f"{where} shares a layer that is not yet stored")
        elif isinstance(op, ops.StoreKeys):
            stored.add(op.layer)
        if isinstance(op, ops.Select):
            selected, visible = True, set()
        written.update(op.writes())
        visible.update(op.writes())
    require(graph.result is None or graph.result in written, f"{name!r} never writes its result")


def check_batch(program: Program, batch: Batch) -> None:
    require(batch.graph in program.graphs, f"the program has no graph {batch.graph!r}")
    slots = [segment.slot for segment in batch.segments]
    require(slots and len(set(slots)) == len(slots), f"a batch needs distinct slots, not {slots}")
    if batch.role == "prefill":
        require(len(slots) == 1, "a prefill batch has one segment")
        require(batch.segments[0].parents is None, "a prefill segment has no parents")
    limits = program.limits
    prompts = [segment for segment in batch.segments if segment.prompt]
    if prompts:
        require(batch.role == "decode", "only a decode batch marks its prompt segments")
        require(list(batch.segments[-len(prompts) :]) == prompts, "prompt segments come last")
        require(all(each.parents is None for each in prompts), "a prompt segment has no parents")
        most = min(SHARED_PROMPT_ROWS, limits.prefill_rows)
        require(sum(each.count for each in prompts) <= most, f"over {most} prompt rows")
        total = sum(segment.count for segment in batch.segments)
        require(total <= limits.rows, f"over {limits.rows} rows")
    for segment in batch.segments:
        prefill = batch.role == "prefill" or segment.prompt
        most = limits.prefill_rows if prefill else limits.draft_rows
        require(1 <= segment.count <= most, f"{segment.count} {batch.role} rows, not 1 to {most}")
        _check_segment(segment, limits)

    rows = sum(segment.count for segment in batch.segments)
    _check_ints("coordinates", batch.coordinates, rows, 3)
    for op in program.graphs[batch.graph].ops:
        if isinstance(op, ops.Embed):
            _check_tokens(batch, op, rows)
        elif isinstance(op, ops.Input):
            require(op.name in batch.inputs, f"the batch lacks the input {op.name!r}")
            shape = batch.inputs[op.name].numpy().shape
            require(shape == (rows, op.out.width), f"input {op.name!r} has shape {shape}")
        elif isinstance(op, ops.Select):
            wanted = batch.wanted
            _check_ints("wanted", wanted, len(wanted))
            require(len(wanted) <= limits.wanted_rows, f"over {limits.wanted_rows} wanted rows")
            require((np.diff([-1, *wanted, rows]) > 0).all(), "wanted rows must ascend in range")


def check_slot(slot: int, limits: Limits) -> None:
    require(0 <= slot < limits.slots, f"slot {slot} is not one of {limits.slots}")


def check_path(segment: Segment, path: Sequence[int]) -> None:
    assert segment.parents is not None
    require(len(path) and all(0 <= row < segment.count for row in path), f"{path} names no rows")
    descends = segment.parents[list(path)].tolist() == [-1, *path[:-1]]
    require(descends, f"{list(path)} is not a path down from row 0")


def _check_segment(segment: Segment, limits: Limits) -> None:
    check_slot(segment.slot, limits)
    if (parents := segment.parents) is not None:
        _check_ints("parents", parents, segment.count)
        earlier = all(0 <= parents[row] < row for row in range(1, segment.count))
        require(parents[0] == -1 and earlier, f"parents {parents} are not a tree under row 0")
    if segment.pages is not None:
        _check_ints("pages", segment.pages, len(segment.pages))
    last = segment.start + max(depths(segment))
    require(last < limits.context, f"cache index {last} is beyond a context of {limits.context}")


def _check_tokens(batch: Batch, op: ops.Embed, rows: int) -> None:
    tokens = batch.tokens
    _check_ints("tokens", tokens, rows)
    require(((tokens >= -1) & (tokens < op.table.rows)).all(), "a token is out of range")
    if op.placeholder is not None:
        return
    needed = (int((tokens == -1).sum()), op.out.width)
    given = (0, op.out.width) if batch.embeddings is None else batch.embeddings.shape
    require(given == needed, f"embeddings have shape {given} where the tokens need {needed}")


def _check_ints(name: str, array: np.ndarray, *shape: int) -> None:
    fits = isinstance(array, np.ndarray) and array.dtype == np.int32 and array.shape == shape
    require(fits, f"{name} must be an int32 array of shape {shape}")
