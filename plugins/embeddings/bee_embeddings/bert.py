"""BERT and its relatives: every token sees every other, and each norm follows its block.

`bert` (which includes XLM-RoBERTa) learns its positions. `nomic-bert` rotates instead, and gates
its MLP.
"""

from __future__ import annotations

import attrs
import numpy as np

from bee_core import ModelError
from bee_core.contracts.arrays import Floats, Ints
from bee_core.contracts.model import Model
from bee_core.contracts.ops import Linear, Mlp, Value
from bee_core.contracts.weights import ModelFile, Weight
from bee_core.models.builder import AttentionBlock, GraphBuilder
from bee_core.models.rope import make_rope

from .embedder import Recipe
from .pooling import Classifier

ARCHITECTURES = ("bert", "nomic-bert")


def describe(file: ModelFile, pooling: str) -> Model:
    tensors = _Tensors(file)
    width, context = tensors.width, file.count("context_length")
    head_dim = width // file.count("attention.head_count")
    if not head_dim or width % head_dim or head_dim % 2:
        raise file.damaged("has attention heads that do not divide its width")
    rotary = file.architecture == "nomic-bert"
    rope = make_rope(head_dim, file.number("rope.freq_base", 10000)) if rotary else None
    table = tensors.take("token_embd.weight", file.weight("token_embd.weight").rows, width)
    positions = None if rotary else tensors.take("position_embd.weight", context, width)
    segments = tensors.take("token_types.weight") if "token_types.weight" in file.weights else None
    if segments and segments.columns != width:
        raise file.damaged(f"has {segments.name} with shape {segments.shape}")

    graph = GraphBuilder(file.number("attention.layer_norm_epsilon"))

    def norm(x: Value, name: str) -> Value:
        weight, bias = (tensors.take(f"{name}.{part}", width) for part in ("weight", "bias"))
        return graph.norm(x, weight, bias, centred=True)

    x = graph.elementwise("add", graph.embed(table), graph.input("offsets", width))
    x, outputs = norm(x, "token_embd_norm"), []
    for block in (f"blk.{number}" for number in range(file.count("block_count"))):
        # No key outlives its own layer, so all of them share one layer of cache.
        attention = tensors.attention(block, head_dim)
        x = graph.attention(x, attention, layer=0, rope=rope, residual=x, causal=False)
        x = norm(x, f"{block}.attn_output_norm")
        x = graph.feed_forward(x, tensors.mlp(block, gated=rotary), residual=x)
        x = norm(x, f"{block}.layer_output_norm")
        outputs.append(x)
    tensors.refuse_leftovers()

    recipe = Recipe(
        pooling,
        context,
        width,
        classifier=Classifier.read(file, width, softmax=False) if pooling == "rank" else None,
        offsets=_Offsets(width, positions, segments),
        bounded=not rotary,
    )
    described = _with_markers(file), graph.finish(x), tuple(outputs), table, table, context
    return Model(*described, embedder=recipe.plan())


@attrs.frozen(eq=False)
class _Offsets:
    """What is added to each token's embedding, for its position and its segment."""

    width: int
    positions: Weight | None
    segments: Weight | None

    def __call__(self, positions: Ints, segments: Ints) -> Floats:
        rows = np.zeros((len(positions), self.width), np.float32)
        if self.positions:
            rows += self.positions.slice_rows(0, int(positions.max()) + 1).floats()[positions]
        if self.segments:  # RoBERTa has only one.
            table = self.segments.floats().reshape(-1, self.width)
            rows += table[np.minimum(segments, len(table) - 1)]
        return rows


class _Tensors:
    def __init__(self, file: ModelFile) -> None:
        self.width = file.count("embedding_length")
        self._file = file
        self._left = {name for name in file.weights if not name.startswith("cls.")}

    def take(self, name: str, *shape: int) -> Weight:
        self._left.discard(name)
        return self._file.weight(name, *shape)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.take(f"{name}.bias", outputs) if f"{name}.bias" in self._left else None
        return Linear(self.take(f"{name}.weight", outputs, inputs), bias)

    def attention(self, block: str, head_dim: int) -> AttentionBlock:
        width = self.width
        if f"{block}.attn_qkv.weight" in self._left:
            stacked = self.take(f"{block}.attn_qkv.weight", 3 * width, width)
            q, k, v = (Linear(stacked.slice_rows(n * width, (n + 1) * width)) for n in range(3))
        else:
            q, k, v = (self.linear(f"{block}.attn_{x}", width, width) for x in "qkv")
        output = self.linear(f"{block}.attn_output", width, width)
        return AttentionBlock(query=q, key=k, value=v, output=output, head_dim=head_dim)

    def mlp(self, block: str, *, gated: bool) -> Mlp:
        hidden = self._file.count("feed_forward_length")
        return Mlp(
            self.linear(f"{block}.ffn_gate", hidden, self.width) if gated else None,
            self.linear(f"{block}.ffn_up", hidden, self.width),
            self.linear(f"{block}.ffn_down", self.width, hidden),
            "silu" if gated else "gelu",
        )

    def refuse_leftovers(self) -> None:
        if self._left:
            raise ModelError(
                f"{self._file.path} has the tensor {min(self._left)!r:.80}, which is no part of a "
                f"{self._file.architecture} model that Bee runs. Use another model."
            )


def _with_markers(file: ModelFile) -> ModelFile:
    """Every text stands between [CLS] and [SEP], which files name in various ways."""
    metadata, prefix = dict(file.metadata), "tokenizer.ggml."
    for role, name in (("bos", "cls"), ("eos", "seperator")):  # GGUF's own spelling.
        metadata[f"{prefix}add_{role}_token"] = True
        if f"{prefix}{name}_token_id" in metadata:
            metadata[f"{prefix}{role}_token_id"] = metadata[f"{prefix}{name}_token_id"]
    return attrs.evolve(file, metadata=metadata)
