"""Gemma 4's assistant: a narrow model with queries alone, which reads two of the target's layers.

Their keys and values are made again here, from the target's taps and with the target's weights, so
the assistant sees them exactly whatever the target's cache type.

The assistant attends from the anchor's position to the tokens before it, but a row always sees
itself. So a step's row stands for the last committed token: it stores that token's key at its time
coordinate, and turns its query by its height coordinate, which is one more.
"""

from __future__ import annotations

import attrs
import numpy as np

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Attention, MatMul, Norm, StoreKeys, Value
from bee_core.contracts.weights import ModelFile
from bee_core.models.builder import GraphBuilder
from bee_core.models.decoder import DecoderFile

from .drafter import Drafter, check_target


@attrs.frozen(eq=False)
class _Source:
    """How the target makes one layer's keys and values."""

    tap: int  # The layer whose output it reads.
    norm: Norm
    projection: MatMul
    attention: Attention

    @classmethod
    def of(cls, target: Model, sliding: bool) -> _Source:
        writers = {value: op for op in target.graph.ops for value in op.writes()}
        storing = [op for op in target.graph.ops if isinstance(op, Attention) and op.store]
        attention = [op for op in storing if bool(op.window) == sliding][-1]
        projection = writers[attention.k]
        norm = writers[projection.reads()[0]]
        if not isinstance(projection, MatMul) or not isinstance(norm, Norm):
            raise target.file.damaged("stores its weights in a way that no assistant can read")
        return cls(target.layer_outputs.index(norm.x), norm, projection, attention)

    def store(self, graph: GraphBuilder, x: Value, layer: int) -> Attention:
        """Returns the target's op, as it would be on this graph's cache layer."""
        op, linears = (
            self.attention,
            dict(zip(self.projection.out, self.projection.linears, strict=True)),
        )
        outputs = graph.project(
            graph.norm(x, self.norm.weight), *dict.fromkeys([linears[op.k], linears[op.v]])
        )
        own = attrs.evolve(op, k=outputs[0], v=outputs[-1], layer=layer)
        graph.add(StoreKeys(**{name: getattr(own, name) for name in attrs.fields_dict(StoreKeys)}))
        return own


def describe(file: ModelFile, target: Model) -> Drafter:
    check_target(
        file,
        target,
        architecture=("gemma4", target.file.architecture),
        hidden_size=(file.count("embedding_length_out"), target.width),
    )
    # Here the blocks that this key counts are the whole model.
    whole = {**file.metadata, f"{file.architecture}.nextn_predict_layers": 0}
    decoder = DecoderFile(attrs.evolve(file, metadata=whole), {})
    slides = decoder.each_layer("attention.sliding_window_pattern")
    sources = [_Source.of(target, sliding) for sliding in (False, True)]
    taps = sorted({len(target.layer_outputs) - 1, *(source.tap for source in sources)})
    width, inner_width = target.width, decoder.width

    def store(graph: GraphBuilder) -> list[Attention]:
        tapped = graph.input("taps", len(taps) * width)
        starts = [taps.index(source.tap) * width for source in sources]
        return [
            source.store(graph, graph.slice(tapped, starts[layer], starts[layer] + width), layer)
            for layer, source in enumerate(sources)
        ]

    def attend(graph: GraphBuilder, x: Value, name: str, stored: Attention) -> Value:
        size = decoder.heads * stored.head_dim
        attention = attrs.evolve(
            stored,
            store=False,
            q=graph.linear(x, decoder.linear(f"{name}.attn_q", size, inner_width)),
            query_norm=decoder.norm(f"{name}.attn_q_norm", stored.head_dim),
            heads=decoder.heads,
            rope=by_height[stored.layer],
            window=stored.window and stored.window - 1,
            out=Value(size),
        )
        graph.add(attention)
        return graph.linear(attention.out, decoder.linear(f"{name}.attn_output", inner_width, size))

    def layer(graph: GraphBuilder, x: Value, block: int, stored: Attention) -> Value:
        def norm(value: Value, part: str, residual: Value | None = None) -> Value:
            return graph.norm(value, decoder.norm(f"blk.{block}.{part}"), residual=residual)

        branch = attend(graph, norm(x, "attn_norm"), f"blk.{block}", stored)
        x = norm(branch, "post_attention_norm", residual=x)
        mlp = attrs.evolve(decoder.mlp(block), activation="gelu_tanh")
        x = norm(graph.feed_forward(norm(x, "ffn_norm"), mlp), "post_ffw_norm", residual=x)
        scale = decoder.tensor(f"blk.{block}.layer_output_scale.weight", 1)
        return graph.elementwise("multiply", x, scale)

    def step(graph: GraphBuilder, embedded: Value, state: Value) -> tuple[Value, Value]:
        stored = store(graph)
        both = graph.concatenate(graph.elementwise("multiply", embedded, width**0.5), state)
        x = graph.linear(both, decoder.linear("nextn.pre_projection", inner_width, 2 * width))
        for block, sliding in enumerate(slides):
            x = layer(graph, x, block, stored[bool(sliding)])
        normed = graph.norm(x, decoder.norm("output_norm"))
        state = graph.linear(normed, decoder.linear("nextn.post_projection", width, inner_width))
        return normed, state

    ropes = [source.attention.rope for source in sources]
    by_height = [rope and attrs.evolve(rope, axes=np.ones_like(rope.axes)) for rope in ropes]
    context = GraphBuilder(decoder.epsilon)
    store(context)
    return Drafter(
        context=context.finish(),
        step=step,
        epsilon=decoder.epsilon,
        head=decoder.tensor("token_embd.weight", target.vocabulary_size, inner_width),
        taps=tuple(taps),
        advances=False,
        table=target.embedding,
    )
