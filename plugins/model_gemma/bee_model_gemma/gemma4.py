"""Gemma 4: Gemma 3's layers, with wider heads in the global ones and a norm on the values.

The 26B-A4B runs experts beside each MLP. E2B and E4B give each layer an embedding of its own, and
their last layers read the keys and values of earlier ones.
"""

import attrs

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Value
from bee_core.contracts.options import Settings
from bee_core.contracts.vocabulary import Markers
from bee_core.contracts.weights import ModelFile
from bee_core.models.decoder import DecoderFile

from .parts import finish, gelu_mlp, sliding_rope

MARKERS = Markers(stop=("<eos>", "<turn|>", "<|tool_response>"))
_PADDING_TOKEN = 0  # An image's rows look up this token's per-layer embedding.


def describe(file: ModelFile, settings: Settings) -> Model:
    return _Gemma4(DecoderFile(file, settings)).model()


class _Gemma4:
    def __init__(self, decoder: DecoderFile) -> None:
        self.decoder, file = decoder, decoder.file
        self.graph, self.tokens = decoder.begin()
        self.slides = decoder.each_layer("attention.sliding_window_pattern")
        self.window = file.count("attention.sliding_window")
        self.sliding_head_dim = file.count("attention.key_length_swa", decoder.head_dim)
        self.sliding_rope = sliding_rope(file, self.sliding_head_dim)
        self.cached_layers = decoder.layers - file.count("attention.shared_kv_layers", 0, minimum=0)
        self.input_width = file.count("embedding_length_per_layer_input", 0, minimum=0)

    def model(self) -> Model:
        graph, decoder = self.graph, self.decoder
        x = graph.elementwise("multiply", self.tokens, decoder.width**0.5)
        layer_inputs = self.layer_inputs(x) if self.input_width else None
        outputs = []
        for block in range(decoder.layers):
            branch = self.attention(self.norm(x, block, "attn_norm"), block)
            x = self.norm(branch, block, "post_attention_norm", residual=x)
            x = self.norm(self.feed_forward(x, block), block, "post_ffw_norm", residual=x)
            if layer_inputs:
                branch = self.gated_input(x, block, *layer_inputs)
                x = self.norm(branch, block, "post_norm", residual=x)
            if scale := decoder.optional(f"blk.{block}.layer_output_scale.weight", 1):
                x = graph.elementwise("multiply", x, scale)
            outputs.append(x)
        return finish(decoder, graph, outputs)

    def norm(self, x: Value, block: int, name: str, residual: Value | None = None) -> Value:
        return self.graph.norm(x, self.decoder.norm(f"blk.{block}.{name}"), residual=residual)

    def attention(self, x: Value, block: int) -> Value:
        decoder, name, sliding = self.decoder, f"blk.{block}", self.slides[block]
        head_dim = self.sliding_head_dim if sliding else decoder.head_dim
        if block >= self.cached_layers:
            return self.shared_attention(x, block, head_dim)
        has_values = decoder.has(f"{name}.attn_v.weight") or decoder.has(f"{name}.attn_qkv.weight")
        weights = decoder.attention(
            block, head_norms=True, head_dim=head_dim, keys_as_values=not has_values
        )
        return self.graph.attention(
            x,
            attrs.evolve(weights, scale=1.0, value_norm=True),
            layer=block,
            rope=self.sliding_rope if sliding else decoder.rope,
            window=self.window if sliding else None,
        )

    def shared_attention(self, x: Value, block: int, head_dim: int) -> Value:
        """Over the cache of the last layer of the same kind that has one."""
        decoder, name, inner = self.decoder, f"blk.{block}", self.decoder.heads * head_dim
        alike = [n for n in range(self.cached_layers) if self.slides[n] == self.slides[block]]
        if not alike:
            raise decoder.file.damaged(f"has no layer whose cache layer {block} could share")
        decoder.ignore(f"{name}.attn_k", f"{name}.attn_v")
        return self.graph.shared_attention(
            x,
            decoder.linear(f"{name}.attn_q", inner, decoder.width),
            decoder.linear(f"{name}.attn_output", decoder.width, inner),
            layer=alike[-1],
            query_norm=decoder.norm(f"{name}.attn_q_norm", head_dim),
        )

    def feed_forward(self, x: Value, block: int) -> Value:
        graph, decoder = self.graph, self.decoder
        dense = graph.feed_forward(self.norm(x, block, "ffn_norm"), gelu_mlp(decoder.mlp(block)))
        if not decoder.has(f"blk.{block}.ffn_gate_inp.weight"):
            return dense
        dense = self.norm(dense, block, "post_ffw_norm_1")
        routed = decoder.experts(block)
        scores = graph.norm(x, decoder.tensor(f"blk.{block}.ffn_gate_inp.scale", decoder.width))
        mixed = graph.feed_forward(
            self.norm(x, block, "pre_ffw_norm_2"),
            attrs.evolve(routed, experts=gelu_mlp(routed.experts)),
            router_x=graph.elementwise("multiply", scores, decoder.width**-0.5),
        )
        return self.norm(mixed, block, "post_ffw_norm_2", residual=dense)

    def layer_inputs(self, embedded: Value) -> tuple[Value, Value]:
        """For all layers side by side: a projection of the embedding, and a second embedding."""
        graph, decoder = self.graph, self.decoder
        total, tokens = self.input_width * decoder.layers, decoder.embedding().rows
        projected = graph.linear(
            embedded, decoder.linear("per_layer_model_proj", total, decoder.width)
        )
        table = decoder.tensor("per_layer_token_embd.weight", tokens, total)
        looked_up = graph.embed(table, placeholder=_PADDING_TOKEN)
        return (
            graph.elementwise("multiply", projected, decoder.width**-0.5),
            graph.elementwise("multiply", looked_up, self.input_width**0.5),
        )

    def gated_input(self, x: Value, block: int, projected: Value, looked_up: Value) -> Value:
        graph, decoder, size = self.graph, self.decoder, self.input_width
        columns = block * size, (block + 1) * size
        both = graph.norm(
            graph.slice(projected, *columns),
            decoder.norm("per_layer_proj_norm", size),
            residual=graph.slice(looked_up, *columns),
        )
        own = graph.elementwise("multiply", both, 0.5**0.5)
        gate = graph.linear(x, decoder.linear(f"blk.{block}.inp_gate", size, decoder.width))
        gated = graph.elementwise("gelu_tanh", gate, own)
        return graph.linear(gated, decoder.linear(f"blk.{block}.proj", decoder.width, size))
