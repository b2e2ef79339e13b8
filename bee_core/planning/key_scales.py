"""Per-channel key scales, measured on one page of built-in text.

A rotation spreads a key's rounding error evenly over its channels. The error of a score is then
the query's length times the key's, and a single outsize channel in either spoils it. Multiplying
a key channel by sqrt(query RMS / key deviation), and dividing the query's by the same, leaves
every score as it was and makes that product least.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

import numpy as np

from ..contracts.arrays import Floats
from ..contracts.backend import Runner
from ..contracts.batch import Batch, Segment, text_coordinates
from ..contracts.codec import PAGE_TOKENS, SINK_TOKENS
from ..contracts.errors import BeeError
from ..contracts.model import Model, Vocabulary
from ..contracts.ops import Attention, Graph, Op, Rope, Select, Tap
from ..contracts.program import Limits
from ..contracts.weights import Weight
from ..files import cache_folder, read_checked, write_checked
from ..logs import get_logger

log = get_logger("key_scales")

METHOD = 1  # Part of the name of a cached result: raise it whenever the result would change.
ROWS = 32  # In one pass, which keeps every layer's queries and keys.
# Scales are rounded to so many steps an octave, so that devices which differ in their last bits
# nearly always agree. They stay within so many octaves of a head's median, for float16's sake.
STEPS = 4
OCTAVES = 7


def measure_key_scales(
    load: Callable[[Graph, Limits], Runner], model: Model, vocabulary: Vocabulary
) -> list[Floats]:
    """Each cache layer's [kv_heads, head_dim]. `load` gives a graph an f16 cache. Kept on disk."""
    layers = [op for op in model.graph.ops if isinstance(op, Attention) and op.store]
    text = (files(__package__) / "key_scales.txt").read_text(encoding="utf-8")
    tokens = np.resize(np.array(vocabulary.encode(text), np.int32), PAGE_TOKENS)
    path = _cache_path(model, layers[0].rope, tokens.tobytes())
    ends = np.cumsum([op.k.width for op in layers])
    steps = np.frombuffer(read_checked(path) if path else b"", np.int8)
    if steps.size != ends[-1]:
        with np.errstate(all="ignore"):  # A damaged model's channels are left unscaled.
            moments = [_Moments(op) for op in layers]
            _run(load, model, tokens, moments)
            steps = np.concatenate([each.steps().ravel() for each in moments])
        _write(path, steps)
    scales = np.split(np.exp2(steps.astype(np.float32) / STEPS), ends[:-1])
    return [each.reshape(op.kv_heads, -1) for op, each in zip(layers, scales, strict=True)]


class _Moments:
    """Sums over one layer's queries and keys, as attention sees them."""

    def __init__(self, op: Attention) -> None:
        self.op = op
        self.count = 0
        self.query_squares, self.keys, self.key_squares = np.zeros((3, op.kv_heads, op.head_dim))

    def add(self, queries: Floats, keys: Floats, positions: np.ndarray) -> None:
        op = self.op
        queries = queries.reshape(len(queries), op.heads, -1)[..., : op.head_dim]  # Not the gate.
        queries = self._normed(queries, op.query_norm)
        keys = self._normed(keys.reshape(len(keys), op.kv_heads, -1), op.key_norm)
        if op.rope:
            # A page's mean removes only the part of a bias that RoPE leaves still. Queries need
            # no turning: a pair's sum of squares is all that counts.
            first, second = _pairs(op.rope)
            turns = np.exp(1j * positions[:, None, None] * op.rope.frequencies)
            turned = (keys[..., first] + 1j * keys[..., second]) * turns
            keys[..., first], keys[..., second] = turned.real, turned.imag
        groups = np.square(queries).sum(axis=0).reshape(op.kv_heads, -1, op.head_dim)
        self.count += len(keys)
        self.query_squares += groups.sum(axis=1)
        self.keys += keys.sum(axis=0)
        self.key_squares += np.square(keys).sum(axis=0)

    def steps(self) -> np.ndarray:
        """Each channel's scale, in steps from its head's median."""
        power = self.query_squares
        variance = self.key_squares - np.square(self.keys) / self.count
        if self.op.rope:
            first, second = _pairs(self.op.rope)
            for sums in (power, variance):
                sums[:, first] = sums[:, second] = sums[:, first] + sums[:, second]
        octaves = np.log2(power / variance) / 4
        for head in octaves:
            known = np.isfinite(head)
            head[:] = np.where(known, head - np.median(head[known]), 0) if known.any() else 0
        return np.asarray(np.round(np.clip(octaves, -OCTAVES, OCTAVES) * STEPS), np.int8)

    def _normed(self, heads: np.ndarray, weight: Weight | None) -> np.ndarray:
        heads = heads.astype(np.float64)
        if weight is not None:
            rms = np.sqrt(np.square(heads).mean(axis=-1, keepdims=True) + self.op.epsilon)
            heads *= weight.floats() / rms
        return heads


def _pairs(rope: Rope) -> tuple[slice, slice]:
    count = len(rope.frequencies)
    if rope.adjacent:
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(count, 2 * count)


def _run(
    load: Callable[[Graph, Limits], Runner],
    model: Model,
    tokens: np.ndarray,
    moments: list[_Moments],
) -> None:
    measured = {each.op for each in moments}
    ops: list[Op] = []
    for op in itertools.takewhile(lambda op: not isinstance(op, Select), model.graph.ops):
        if isinstance(op, Attention) and op in measured:
            ops += [Tap(x=op.q), Tap(x=op.k)]
        ops.append(op)
    limits = Limits(slots=1, context=PAGE_TOKENS, prefill_rows=ROWS, draft_rows=1, wanted_rows=1)
    edges = np.cumsum([op.x.width for op in ops if isinstance(op, Tap)])[:-1]
    nothing = np.zeros(0, np.int32)
    with contextlib.closing(load(Graph(tuple(ops)), limits)) as runner:
        for start in range(0, PAGE_TOKENS, ROWS):
            positions = np.arange(start, start + ROWS, dtype=np.int32)
            segment = Segment(slot=0, start=start, count=ROWS, pages=nothing)
            coordinates = text_coordinates(positions)
            batch = Batch("prefill", [segment], tokens[positions], coordinates, wanted=nothing)
            taps = runner.forward(batch).taps
            assert taps is not None
            paged = positions >= SINK_TOKENS
            parts = np.split(taps.numpy()[paged], edges, axis=1)
            for layer, queries, keys in zip(moments, parts[::2], parts[1::2], strict=True):
                layer.add(queries, keys, positions[paged])


def _cache_path(model: Model, rope: Rope | None, sample: bytes) -> Path | None:
    try:
        path = model.file.path.resolve()
        status = path.stat()
    except OSError:
        return None
    identity = (METHOD, str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    frequencies = rope.frequencies.tobytes() if rope else b""
    digest = hashlib.sha256(repr(identity).encode() + frequencies + sample).hexdigest()
    return cache_folder() / "key-scales" / digest[:32]


def _write(path: Path | None, steps: np.ndarray) -> None:
    if path is None:
        return
    try:
        write_checked(path, steps.tobytes())
    except BeeError as fault:
        log.info(f"Key scales will be measured again at the next start. {fault}")
