"""What decoder-only models share: sizes from the header, and tensors checked against them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import attrs
import numpy as np

from ..contracts.errors import ModelError
from ..contracts.model import Model
from ..contracts.ops import FeedForward, Graph, Linear, MatMul, Mlp, Value
from ..contracts.weights import ModelFile, Weight
from .builder import AttentionBlock, DecoderLayer, ExpertsBlock, GraphBuilder
from .rewriting import scale_products, stored_name
from .rope import FACTORS_TENSOR, read_rope, trained_context

_LARGEST_HEAD = 1024


class DecoderFile:
    """A GGUF file under llama.cpp's names. Only its header is read.

    `assumed` gives what a family takes for keys that its files may lack. `rope_factors` names the
    tensor that divides each pair's frequency, if the file has it.
    """

    def __init__(
        self,
        file: ModelFile,
        settings: Mapping[str, Any],
        *,
        adjacent_rope: bool = False,
        assumed: Mapping[str, Any] | None = None,
        rope_factors: str = FACTORS_TENSOR,
    ) -> None:
        if assumed:
            keys = {f"{file.architecture}.{key}": value for key, value in assumed.items()}
            file = attrs.evolve(file, metadata=ChainMap(cast(Any, file.metadata), keys))
        self.file = file
        self.width = file.count("embedding_length")
        self.heads = file.count("attention.head_count")
        self.head_dim = file.count("attention.key_length", self.width // self.heads)
        self.epsilon = file.number("attention.layer_norm_rms_epsilon")
        self._scale = file.number("attention.scale", 0)
        # Multi-token prediction blocks come last, and play no part in the model's own pass.
        self._blocks = file.count("block_count")
        self.layers = self._blocks - file.count("nextn_predict_layers", 0, minimum=0)
        self._check_sizes()
        self.kv_heads = max(self.each_layer("attention.head_count_kv", lambda _: self.heads))
        self.rope = read_rope(
            file, settings, self.head_dim, adjacent=adjacent_rope, factors=rope_factors
        )
        self.trained_context = trained_context(file, settings)
        self._used = {rope_factors}

    def _check_sizes(self) -> None:
        file = self.file
        if not 1 <= self.layers <= self._blocks <= len(file.weights):
            raise file.damaged(
                f"has block_count = {self._blocks}, with {self.layers} layers to run "
                f"and {len(file.weights)} tensors"
            )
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

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.file.path} is a {self.file.architecture} model with {feature}, "
            "which Bee does not run. Use another model or another conversion of it."
        )

    def factor(self, key: str, default: float) -> float:
        """A constant of the arithmetic. Converters write 0 for one that the model lacks."""
        value = self.file.number(key, 0)
        if value and not 1e-6 <= value <= 1e6:
            raise self.file.damaged(f"has {key} = {value}, which is out of range")
        return float(value or default)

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

    def _layer_count(self, key: str, block: int, default: int | None = None) -> int:
        stated = self.file.metadata.get(f"{self.file.architecture}.{key}")
        if not isinstance(stated, np.ndarray):
            return self.file.count(key, default)
        if stated.dtype.kind not in "iu" or block >= len(stated) or stated[block] < 1:
            raise self.file.damaged(f"has no {key} for block {block}")
        return int(stated[block])

    def ignore(self, *prefixes: str) -> None:
        """Accept tensors that begin so, though the graph does not read them."""
        self._used.update(name for name in self.file.weights if name.startswith(prefixes))

    def has(self, name: str) -> bool:
        return name in self.file.weights

    def tensor(self, name: str, *shape: int) -> Weight:
        self._used.add(name)
        return self.file.weight(name, *shape)

    def optional(self, name: str, *shape: int) -> Weight | None:
        return self.tensor(name, *shape) if self.has(name) else None

    def norm(self, name: str, width: int | None = None) -> Weight:
        return self.tensor(f"{name}.weight", width or self.width)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A matrix, with its bias if the file has one."""
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.optional(f"{name}.bias", outputs))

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
        self,
        block: int,
        *,
        head_norms: bool = False,
        gated: bool = False,
        head_dim: int | None = None,
        keys_as_values: bool = False,
    ) -> AttentionBlock:
        head_dim = head_dim or self.head_dim
        kv_heads = self._layer_count("attention.head_count_kv", block, self.heads)
        if self.heads % kv_heads:
            raise self.file.damaged(f"has {self.heads} heads for {kv_heads} KV heads")
        inner, cached = self.heads * head_dim, kv_heads * head_dim
        outputs = {"attn_q": 2 * inner if gated else inner, "attn_k": cached, "attn_v": cached}
        if keys_as_values:
            del outputs["attn_v"]
        query, *cached_linears = self.projections(block, "attn_qkv", **outputs)
        return AttentionBlock(
            query=query,
            key=cached_linears[0],
            value=cached_linears[-1],
            output=self.linear(f"blk.{block}.attn_output", self.width, inner),
            head_dim=head_dim,
            query_norm=self.norm(f"blk.{block}.attn_q_norm", head_dim) if head_norms else None,
            key_norm=self.norm(f"blk.{block}.attn_k_norm", head_dim) if head_norms else None,
            gated=gated,
            scale=self._scale or None,
        )

    def mlp(self, block: int, suffix: str = "", size_key: str = "feed_forward_length") -> Mlp:
        hidden = self._layer_count(size_key, block)
        return Mlp(
            gate=self.linear(f"blk.{block}.ffn_gate{suffix}", hidden, self.width),
            up=self.linear(f"blk.{block}.ffn_up{suffix}", hidden, self.width),
            down=self.linear(f"blk.{block}.ffn_down{suffix}", self.width, hidden),
        )

    def experts(self, block: int) -> ExpertsBlock:
        """With the biases and scales that the file has. Gate and up may be one tensor."""
        count, top_k = self.file.count("expert_count"), self.file.count("expert_used_count")
        if top_k > count:
            raise self.file.damaged(f"has expert_used_count = {top_k} for {count} experts")
        hidden, ffn = self._layer_count("expert_feed_forward_length", block), f"blk.{block}.ffn"

        def bank(part: str, outputs: int, inputs: int) -> Linear:
            weight = self.tensor(f"{ffn}_{part}_exps.weight", count, outputs, inputs)
            return Linear(weight, self.optional(f"{ffn}_{part}_exps.bias", count, outputs))

        if self.has(f"{ffn}_gate_up_exps.weight"):
            both = self.tensor(f"{ffn}_gate_up_exps.weight", count, 2 * hidden, self.width)
            gate, up = (Linear(both.slice_expert_rows(at, at + hidden)) for at in (0, hidden))
        else:
            gate, up = bank("gate", hidden, self.width), bank("up", hidden, self.width)
        router = self.linear(f"{ffn}_gate_inp", count, self.width)
        return ExpertsBlock(
            router=router.weight,
            router_bias=router.bias,
            experts=Mlp(gate, up, bank("down", self.width, hidden)),
            top_k=top_k,
            expert_scales=self.optional(f"{ffn}_down_exps.scale", count),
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

    def finish(
        self,
        graph: GraphBuilder,
        layer_outputs: Sequence[Value],
        *,
        after_head: Callable[[Value], Value] | None = None,
    ) -> Model:
        """Add the final norm and the head, which without a matrix of its own is the embedding."""
        embedding = self.embedding()
        own_head = self.has("output.weight")
        head = self.linear("output", *embedding.shape) if own_head else Linear(embedding)
        logits = graph.logits(layer_outputs[-1], self.norm("output_norm"), head)
        described = self.scaled(graph.finish(after_head(logits) if after_head else logits))
        self._refuse_leftovers()
        return Model(
            file=self.file,
            graph=described,
            layer_outputs=tuple(layer_outputs),
            embedding=embedding,
            head=head.weight,
            trained_context=self.trained_context,
        )

    def scaled(self, graph: Graph) -> Graph:
        """The graph, with each product times the NAME.scale that stands beside its NAME.weight."""
        multiplied = (op for op in graph.ops if isinstance(op, MatMul | FeedForward))
        scales = {}
        names = {stored_name(weight) for op in multiplied for weight in op.weights()}
        for name in names - {"token_embd.weight"}:  # A tied head's scale would be the lookup's too.
            if scale := self.optional(name.removesuffix(".weight") + ".scale", 1):
                scales[name] = scale
        # These serve engines that quantise activations to the weights' type, as Bee does not.
        self._used.update(name for name in self.file.weights if name.endswith(".input_scale"))
        return scale_products(graph, scales) if scales else graph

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
