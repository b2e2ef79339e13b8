"""Running built-in text through a model at its first load, and keeping what that shows."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from ..contracts.arrays import Floats, Ints
from ..contracts.backend import Runner
from ..contracts.batch import Batch, Segment, text_coordinates
from ..contracts.errors import BeeError
from ..contracts.model import Model, Vocabulary
from ..contracts.ops import Attention, Graph, Op, Rope, Select, Tap, Value
from ..contracts.program import Limits
from ..contracts.weights import Weight
from ..files import cache_folder, read_checked, write_checked
from ..logs import get_logger

log = get_logger("calibration")

ROWS = 32  # In one pass, which keeps every tapped value.

Load = Callable[[Graph, Limits], Runner]  # Gives a graph a cache that is all exact.


def sample(vocabulary: Vocabulary, name: str, count: int) -> Ints:
    text = (files(__package__) / name).read_text(encoding="utf-8")
    return np.resize(np.array(vocabulary.encode(text), np.int32), count)


def tapped(
    load: Load, model: Model, tokens: Ints, values: Sequence[Value]
) -> Iterator[tuple[Ints, dict[Value, Floats]]]:
    """For each pass over `tokens`, its positions and its rows of `values`."""
    ops: list[Op] = []
    for op in itertools.takewhile(lambda op: not isinstance(op, Select), model.graph.ops):
        ops += [op, *(Tap(x=value) for value in op.writes() if value in values)]
    taps = [op.x for op in ops if isinstance(op, Tap)]
    edges = np.cumsum([value.width for value in taps])[:-1]
    limits = Limits(slots=1, context=len(tokens), prefill_rows=ROWS, draft_rows=1, wanted_rows=1)
    nothing = np.zeros(0, np.int32)
    with contextlib.closing(load(Graph(tuple(ops)), limits)) as runner:
        for start in range(0, len(tokens), ROWS):
            positions = np.arange(start, start + ROWS, dtype=np.int32)
            segment = Segment(slot=0, start=start, count=ROWS, pages=nothing)
            coordinates = text_coordinates(positions)
            batch = Batch("prefill", [segment], tokens[positions], coordinates, wanted=nothing)
            rows = runner.forward(batch).taps
            assert rows is not None
            yield positions, dict(zip(taps, np.split(rows.numpy(), edges, axis=1), strict=True))


def queries_and_keys(op: Attention, q: Floats, k: Floats, positions: Ints) -> list[np.ndarray]:
    """Both as attention sees them: [rows, heads, head_dim], normed and rotated."""
    q = q.reshape(len(q), op.heads, -1)[..., : op.head_dim]  # Not the gate.
    k = k.reshape(len(k), op.kv_heads, -1)
    both = [_normed(q, op.query_norm, op.epsilon), _normed(k, op.key_norm, op.epsilon)]
    if op.rope:
        first, second = rope_pairs(op.rope)
        turns = np.exp(1j * positions[:, None, None] * op.rope.frequencies)
        for heads in both:
            rotated = (heads[..., first] + 1j * heads[..., second]) * turns
            heads[..., first], heads[..., second] = rotated.real, rotated.imag
    return both


def rope_pairs(rope: Rope) -> tuple[slice, slice]:
    count = len(rope.frequencies)
    if rope.adjacent:
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(count, 2 * count)


def _normed(heads: np.ndarray, weight: Weight | None, epsilon: float) -> np.ndarray:
    heads = heads.astype(np.float64)
    if weight is not None:
        heads *= weight.floats() / np.sqrt(np.square(heads).mean(axis=-1, keepdims=True) + epsilon)
    return heads


def kept(
    kind: str, method: int, model: Model, tokens: Ints, size: int, measure: Callable[[], np.ndarray]
) -> np.ndarray:
    """The `size` int8 values that `measure` gives, from the cache folder if they are there."""
    path = _cache_path(kind, method, model, tokens)
    found = np.frombuffer(read_checked(path) if path else b"", np.int8)
    if found.size == size:
        return found
    with np.errstate(all="ignore"):  # A damaged model must still get usable figures.
        found = measure()
    try:
        if path:
            write_checked(path, found.tobytes())
    except BeeError as fault:
        log.info(f"The {kind.replace('-', ' ')} will be measured again at the next start. {fault}")
    return found


def _cache_path(kind: str, method: int, model: Model, tokens: Ints) -> Path | None:
    try:
        path = model.file.path.resolve()
        status = path.stat()
    except OSError:
        return None
    identity = (method, str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    rope = next(op.rope for op in model.graph.ops if isinstance(op, Attention))
    frequencies = rope.frequencies.tobytes() if rope else b""
    digest = hashlib.sha256(repr(identity).encode() + frequencies + tokens.tobytes()).hexdigest()
    return cache_folder() / kind / digest[:32]
