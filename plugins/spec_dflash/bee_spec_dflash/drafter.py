"""A drafter as two graphs over one cache, checked against its target.

context  The target's taps for each committed token are fused into one row, and every layer
         caches a key and a value of that row. Nothing else of the target's states is kept.
draft    The anchor and a run of mask tokens pass through Qwen3 layers, which attend to that
         context and to the block. Row j gives the logits of the j-th token after the anchor.

DFlash2 wraps each half of a layer in convolutions down the block, and adds a selector.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from bee_core import ModelError
from bee_core.contracts.arrays import Ints
from bee_core.contracts.model import Model
from bee_core.contracts.ops import Convolve, Graph, Linear, Value
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.models.builder import DecoderLayer, GraphBuilder
from bee_core.models.decoder import DecoderFile

from . import basis
from .dialects import MASK_KEY
from .pairing import check_target
from .selector import Selector

LARGEST_BLOCK = 256
# Keys that change the arithmetic in ways that Bee does not follow, with their harmless values.
_UNSUPPORTED_KEYS = {
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "partial_rotary_factor": (1,),
    "hidden_activation": ("silu",),
    "hyper_connection.count": (0,),
    "attention.value_scale": (0, 1),
    "attention.kv_lora_rank": (0,),
    "attention.rope_pattern": (1,),
}


@attrs.frozen(eq=False, kw_only=True)
class Drafter:
    context: Graph
    draft: Graph
    taps: tuple[int, ...]
    block: int
    mask_token: int
    causal: bool  # In every layer, so that no row depends on those after it.
    token_ids: Ints | None  # Of each column of the logits, where the vocabulary is reduced.
    selector: Selector | None  # The draft graph then taps what it needs of each row.


def describe(file: ModelFile, target: Model) -> Drafter:
    """`file` is in llama.cpp's dialect. Raises if it does not suit `target`."""
    _refuse_unsupported(file)
    # A language model must be causal. A drafter's own masks are chosen below.
    as_causal = {**file.metadata, "dflash.attention.causal": True}
    decoder = DecoderFile(attrs.evolve(file, metadata=as_causal), {})
    taps = _taps(file)
    check_target(file, target, decoder.width, taps)
    layers = [
        decoder.layer(number, decoder.attention(number, head_norms=True), decoder.mlp(number))
        for number in range(decoder.layers)
    ]
    windows = _windows(file, len(layers))
    # As z-lab has it: sliding layers are causal and full ones are not, unless the file says.
    stated = file.metadata.get("dflash.attention.causal")
    causal = [stated if isinstance(stated, bool) else window is not None for window in windows]

    context = GraphBuilder(decoder.epsilon)
    features = context.input("taps", len(taps) * decoder.width)
    fused = context.linear(features, decoder.linear("fc", decoder.width, features.width))
    fused = context.norm(fused, decoder.norm("enc.output_norm"))
    draft = GraphBuilder(decoder.epsilon)
    table = file.optional("token_embd.weight", *target.embedding.shape) or target.embedding
    x = draft.embed(table)
    if table is target.embedding:
        x = basis.after_embedding(draft, x, target)
    selector = Selector.read(file, target.vocabulary_size)
    for number, layer in enumerate(layers):
        context.store_keys(fused, layer.attention, layer=number, rope=decoder.rope)
        mask: dict[str, Any] = {
            "rope": decoder.rope,
            "causal": causal[number],
            "window": windows[number],
        }
        if selector:
            x = _convolved_layer(decoder, draft, x, layer, number, mask)
        else:
            x = draft.decoder_layer(x, layer, layer=number, **mask)
    head, token_ids = _head(file, target)
    norm = decoder.norm("output_norm")
    if selector:
        hidden = decoder.linear("selector_hidden", selector.rank, decoder.width)
        draft.tap(draft.linear(draft.norm(x, norm), hidden))
    x = draft.norm(draft.select(x), norm)
    if "output.weight" not in file.weights:
        x = basis.before_head(draft, x, target)
    drafter = Drafter(
        context=context.finish(),
        draft=draft.finish(draft.linear(x, Linear(head))),
        selector=selector,
        taps=taps,
        block=_block(file),
        mask_token=_mask_token(file, target),
        causal=all(causal),
        token_ids=token_ids,
    )
    _refuse_leftovers(file, drafter)
    return drafter


def _convolved_layer(
    decoder: DecoderFile,
    graph: GraphBuilder,
    x: Value,
    layer: DecoderLayer,
    number: int,
    mask: Mapping[str, Any],
) -> Value:
    width, taps = decoder.width, decoder.file.count("conv_kernel_size")
    size = taps * (width // decoder.file.count("conv_group_size"))

    def wrapped(x: Value, norm: Weight, name: str, branch: Callable[[Value], Value]) -> Value:
        """A convolution before the branch and one after, both steered by the branch's input."""
        bases = decoder.tensor(f"blk.{number}.{name}_conv_base", 2, taps, width)
        both = decoder.linear(f"blk.{number}.{name}_conv_proj", 2 * size, width).weight
        normed = graph.norm(x, norm)
        before, after = graph.project(
            normed, *(Linear(both.slice_rows(n, n + size)) for n in (0, size))
        )
        inner = graph.emit(
            Convolve, width, x=normed, base=bases.slice_rows(0, taps), dynamic=before
        )
        base = bases.slice_rows(taps, 2 * taps)
        return graph.emit(Convolve, width, x=branch(inner), base=base, dynamic=after, residual=x)

    attend = functools.partial(graph.attention, block=layer.attention, layer=number, **mask)
    x = wrapped(x, layer.attention_norm, "attn", attend)
    return wrapped(x, layer.mlp_norm, "ffn", functools.partial(graph.feed_forward, mlp=layer.mlp))


def _unsupported(file: ModelFile, feature: str) -> ModelError:
    return ModelError(
        f"{file.path} is a DFlash drafter with {feature}, which Bee does not run. "
        "Use another drafter for this target, or make one with `bee dflash train`."
    )


def _refuse_unsupported(file: ModelFile) -> None:
    for key, harmless in _UNSUPPORTED_KEYS.items():
        value = file.metadata.get(f"dflash.{key}", harmless[0])
        if not all(each in harmless for each in np.asarray(value, object).ravel()):
            raise _unsupported(file, f"{key} = {value!r:.40}")
    if "blk.0.attn_k.weight" in file.weights and "blk.0.attn_v.weight" not in file.weights:
        raise _unsupported(file, "keys that serve as values (no attn_v)")


def _refuse_leftovers(file: ModelFile, drafter: Drafter) -> None:
    ops = (*drafter.context.ops, *drafter.draft.ops)
    used = {weight.name.partition("[")[0] for op in ops for weight in op.weights()}
    used |= {table.name for table in drafter.selector.tables} if drafter.selector else set()
    for weight in file.weights.values():
        if weight.name not in used and weight.name not in ("d2t", "rope_freqs.weight"):
            raise _unsupported(file, f"the extra tensor {weight.name!r:.80}")


def _taps(file: ModelFile) -> tuple[int, ...]:
    entering = file.metadata.get("dflash.target_layers")
    if not isinstance(entering, np.ndarray) or entering.dtype.kind not in "iu" or not entering.size:
        raise file.damaged("does not list the target layers that it reads")
    taps = tuple(layer - 1 for layer in entering.tolist())
    if taps[0] < 0 or list(taps) != sorted(set(taps)):
        raise _unsupported(file, f"taps that are not rising layers ({taps!s:.60})")
    return taps


def _windows(file: ModelFile, layers: int) -> list[int | None]:
    window = file.count("attention.sliding_window", 0, minimum=0)
    if not window:
        return [None] * layers
    pattern = file.metadata.get("dflash.attention.sliding_window_pattern", np.ones(layers))
    if not isinstance(pattern, np.ndarray) or pattern.shape != (layers,):
        raise file.damaged(f"does not say which of its {layers} layers have a sliding window")
    return [window if sliding else None for sliding in pattern]


def _block(file: ModelFile) -> int:
    block = file.count("block_size", 16, minimum=2)
    if block > LARGEST_BLOCK:
        raise file.damaged(f"has a block size of {block}, which is out of range")
    return block


def _mask_token(file: ModelFile, target: Model) -> int:
    token = file.metadata.get(MASK_KEY)
    if type(token) is not int or not 0 <= token < target.embedding.rows:
        raise file.damaged(f"has the mask token {token!r:.20}, which its target lacks")
    return token


def _head(file: ModelFile, target: Model) -> tuple[Weight, Ints | None]:
    """A reduced vocabulary without a head of its own takes its rows from the target's."""
    table = file.optional("d2t")
    if table is None:
        return file.optional("output.weight", *target.head.shape) or target.head, None
    if table.type not in ("I32", "I64") or len(table.shape) != 1:
        raise file.damaged("has a d2t that is not a list of token ids")
    ids = table.bytes().view(np.int32 if table.type == "I32" else np.int64)[0]
    if ids.min() < 0 or ids.max() >= target.vocabulary_size or len(np.unique(ids)) < len(ids):
        raise file.damaged("has token ids in d2t that repeat, or that its target lacks")
    head = file.optional("output.weight", len(ids), target.width)
    if head is None:
        head = target.head.take_rows(ids)
    return head, ids.astype(np.int32)
