"""What decoder-only models share: sizes from the header, and tensors checked against them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import attrs
import numpy as np

from ..contracts.errors import ModelError
from ..contracts.model import Model
from ..contracts.ops import Linear, Mlp, Value
from ..contracts.weights import ModelFile, Weight
from .builder import AttentionBlock, DecoderLayer, ExpertsBlock, GraphBuilder
from .rope import FACTORS_TENSOR, read_rope, trained_context

_LARGEST_HEAD = 1024


class DecoderFile:
    """A GGUF file under llama.cpp's names. Only its header is read."""

    def __init__(
        self, file: ModelFile, settings: Mapping[str, Any], *, adjacent_rope: bool = False
    ) -> None:
        self.file = file
        self.width = file.count("embedding_length")
        self.heads = file.count("attention.head_count")
        self.kv_heads = file.count("attention.head_count_kv", self.heads)
        self.head_dim = file.count("attention.key_length", self.width // self.heads)
        self.epsilon = file.number("attention.layer_norm_rms_epsilon")
        self._scale = file.number("attention.scale", 0)
        # Multi-token prediction blocks come last, and play no part in the model's own pass.
        self._blocks = file.count("block_count")
        self.layers = self._blocks - file.count("nextn_predict_layers", 0, minimum=0)
        self._check_sizes()
        self.rope = read_rope(file, settings, self.head_dim, adjacent=adjacent_rope)
        self.trained_context = trained_context(file, settings)
        self._used = {FACTORS_TENSOR}

    def _check_sizes(self) -> None:
        file = self.file
        if not 1 <= self.layers <= self._blocks <= len(file.weights):
            raise file.damaged(
                f"has block_count = {self._blocks}, with {self.layers} layers to run "
                f"and {len(file.weights)} tensors"
            )
        if self.heads % self.kv_heads:
            raise file.damaged(f"has {self.heads} heads for {self.kv_heads} KV heads")
        if self.head_dim > _LARGEST_HEAD:
            raise file.damaged(f"has heads of {self.head_dim} channels, which is out of range")
        if not 0 < self.epsilon < 1:
            raise file.damaged(f"has a norm epsilon of {self.epsilon}, which is out of range")
        if not 0 <= self._scale <= 1:
            raise file.damaged(f"has attention.scale = {self._scale}, which is out of range")
        if file.count("attention.value_length", self.head_dim) != self.head_dim:
            raise self.unsupported("keys and values of different sizes")
        if not file.number("attention.causal", True):
            raise self.unsupported("bidirectional attention")
        if file.number("rope.scaling.yarn_log_multiplier", 0):
            raise self.unsupported("a YaRN magnitude of its own (yarn_log_multiplier)")

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.file.path} is a {self.file.architecture} model with {feature}, "
            "which Bee does not run. Use another model or another conversion of it."
        )

    def each_layer(self, key: str, default: Callable[[int], int] | None = None) -> list[int]:
        """A key that holds a count or a flag for each layer, or one for all."""
        stated = self.file.metadata.get(f"{self.file.architecture}.{key}")
        if stated is None and default:
            return [default(block) for block in range(self.layers)]
        if not isinstance(stated, np.ndarray):
            return [self.file.count(key, minimum=0)] * self.layers
        if stated.dtype.kind not in "biu" or len(stated) < self.layers or stated.min() < 0:
            raise self.file.damaged(f"has {key} unfit for {self.layers} layers")
        return [int(value) for value in stated[: self.layers]]

    def has(self, name: str) -> bool:
        return name in self.file.weights

    def tensor(self, name: str, *shape: int) -> Weight:
        self._used.add(name)
        return self.file.weight(name, *shape)

    def norm(self, name: str, width: int | None = None) -> Weight:
        return self.tensor(f"{name}.weight", width or self.width)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A matrix, with its bias if the file has one."""
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        bias = self.tensor(f"{name}.bias", outputs) if self.has(f"{name}.bias") else None
        return Linear(weight, bias)

    def projections(self, block: int, stacked: str, **outputs: int) -> list[Linear]:
        """Projections of the residual stream, stored one by one or as the rows of `stacked`."""
        prefix = f"blk.{block}."
        if not self.has(f"{prefix}{stacked}.weight"):
            return [self.linear(prefix + name, rows, self.width) for name, rows in outputs.items()]
        whole = self.linear(prefix + stacked, sum(outputs.values()), self.width)
        return [
            Linear(whole.weight.slice_rows(*rows), whole.bias and _slice_vector(whole.bias, *rows))
            for rows in pairwise(accumulate(outputs.values(), initial=0))
        ]

    def attention(
        self, block: int, *, head_norms: bool = False, gated: bool = False
    ) -> AttentionBlock:
        inner, cached = self.heads * self.head_dim, self.kv_heads * self.head_dim
        query, key, value = self.projections(
            block, "attn_qkv", attn_q=2 * inner if gated else inner, attn_k=cached, attn_v=cached
        )
        return AttentionBlock(
            query=query,
            key=key,
            value=value,
            output=self.linear(f"blk.{block}.attn_output", self.width, inner),
            head_dim=self.head_dim,
            query_norm=self.norm(f"blk.{block}.attn_q_norm", self.head_dim) if head_norms else None,
            key_norm=self.norm(f"blk.{block}.attn_k_norm", self.head_dim) if head_norms else None,
            gated=gated,
            scale=self._scale or None,
        )

    def mlp(self, block: int, suffix: str = "", size_key: str = "feed_forward_length") -> Mlp:
        hidden = self.file.count(size_key)
        return Mlp(
            gate=self.linear(f"blk.{block}.ffn_gate{suffix}", hidden, self.width),
            up=self.linear(f"blk.{block}.ffn_up{suffix}", hidden, self.width),
            down=self.linear(f"blk.{block}.ffn_down{suffix}", self.width, hidden),
        )

    def experts(self, block: int) -> ExpertsBlock:
        if self.has(f"blk.{block}.ffn_gate_up_exps.weight"):
            raise self.unsupported("its experts' gate and up matrices fused (ffn_gate_up_exps)")
        count, top_k = self.file.count("expert_count"), self.file.count("expert_used_count")
        if top_k > count:
            raise self.file.damaged(f"has expert_used_count = {top_k} for {count} experts")
        hidden = self.file.count("expert_feed_forward_length")

        def bank(name: str, outputs: int, inputs: int) -> Linear:
            return Linear(self.tensor(f"blk.{block}.{name}_exps.weight", count, outputs, inputs))

        return ExpertsBlock(
            router=self.tensor(f"blk.{block}.ffn_gate_inp.weight", count, self.width),
            experts=Mlp(
                gate=bank("ffn_gate", hidden, self.width),
                up=bank("ffn_up", hidden, self.width),
                down=bank("ffn_down", self.width, hidden),
            ),
            top_k=top_k,
        )

    def layer(self, block: int, attention: AttentionBlock, mlp: Mlp | ExpertsBlock) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(f"blk.{block}.attn_norm"),
            attention=attention,
            mlp_norm=self.norm(f"blk.{block}.ffn_norm"),
            mlp=mlp,
        )

    def embedding(self) -> Weight:
        rows = self.file.weight("token_embd.weight").rows
        tokens = self.file.metadata.get("tokenizer.ggml.tokens", ())
        if isinstance(tokens, Sequence) and len(tokens) > rows:
            raise self.file.damaged(f"has {len(tokens)} tokens but only {rows} embeddings")
        return self.tensor("token_embd.weight", rows, self.width)

    def begin(self) -> tuple[GraphBuilder, Value]:
        """A new graph, and the residual stream that enters its first layer."""
        graph = GraphBuilder(self.epsilon)
        return graph, graph.embed(self.embedding())

    def finish(self, graph: GraphBuilder, layer_outputs: Sequence[Value]) -> Model:
        """Add the final norm and the head, which without a matrix of its own is the embedding."""
        embedding = self.embedding()
        own_head = self.has("output.weight")
        head = self.linear("output", *embedding.shape) if own_head else Linear(embedding)
        logits = graph.logits(layer_outputs[-1], self.norm("output_norm"), head)
        self._refuse_leftovers()
        return Model(
            file=self.file,
            graph=graph.finish(logits),
            layer_outputs=tuple(layer_outputs),
            embedding=embedding,
            head=head.weight,
            trained_context=self.trained_context,
        )

    def stack(self, layers: Sequence[DecoderLayer]) -> Model:
        """The whole model, where it is nothing but these layers in turn."""
        graph, x = self.begin()
        outputs = []
        for number, layer in enumerate(layers):
            x = graph.decoder_layer(x, layer, layer=number, rope=self.rope)
            outputs.append(x)
        return self.finish(graph, outputs)

    def _refuse_leftovers(self) -> None:
        """A tensor that the graph never reads is a feature that it would get wrong."""
        skipped = tuple(f"blk.{block}." for block in range(self.layers, self._blocks))
        for name in self.file.weights:
            if name not in self._used and not name.startswith(skipped):
                raise self.unsupported(f"the extra tensor {name!r:.80}")


def _slice_vector(vector: Weight, start: int, stop: int) -> Weight:
    column = attrs.evolve(vector, shape=(vector.columns, 1))
    return attrs.evolve(column.slice_rows(start, stop), shape=(stop - start,))
