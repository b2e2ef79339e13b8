"""The MTP block of Qwen 3.5 and later: one gated attention layer, with a cache of its own.

A row pairs a token with the state that predicted it, and predicts the token after.
"""

from __future__ import annotations

import attrs
import numpy as np

from bee_core.contracts.model import Model
from bee_core.contracts.ops import Attention, HadamardTransform, Mlp, Value
from bee_core.contracts.weights import ModelFile
from bee_core.models.builder import ExpertsBlock, GraphBuilder
from bee_core.models.decoder import DecoderFile

from .drafter import Drafter, check_target, final_norm


def describe(file: ModelFile, target: Model) -> Drafter:
    decoder = DecoderFile(_block_alone(file), {})
    check_target(
        file,
        target,
        architecture=(file.architecture, target.file.architecture),
        hidden_size=(decoder.width, target.width),
    )
    if any(isinstance(op, HadamardTransform) for op in target.graph.ops):
        raise decoder.unsupported("an MTP block for weights in a rotated basis")
    width, output_norm = decoder.width, final_norm(target).weight
    rope = next(op.rope for op in target.graph.ops if isinstance(op, Attention))
    table = decoder.optional("blk.0.nextn.embed_tokens.weight", *target.embedding.shape)
    table = table or target.embedding
    head = decoder.optional("blk.0.nextn.shared_head_head.weight", *target.head.shape)
    head_norm = decoder.optional("blk.0.nextn.shared_head_norm.weight", width) or output_norm
    attention = decoder.attention(0, head_norms=True, gated=True)

    def fused(graph: GraphBuilder, embedded: Value, state: Value) -> tuple[Value, Value]:
        """The residual stream, and attention's input."""
        both = graph.concatenate(
            graph.norm(embedded, decoder.norm("blk.0.nextn.enorm")),
            graph.norm(state, decoder.norm("blk.0.nextn.hnorm")),
        )
        x = graph.linear(both, decoder.linear("blk.0.nextn.eh_proj", width, 2 * width))
        return x, graph.norm(x, decoder.norm("blk.0.attn_norm"))

    def step(graph: GraphBuilder, embedded: Value, state: Value) -> tuple[Value, Value]:
        x, normed = fused(graph, embedded, state)
        x = graph.attention(normed, attention, layer=0, rope=rope, residual=x)
        normed = graph.norm(x, decoder.norm("blk.0.post_attention_norm"))
        normed = graph.norm(graph.feed_forward(normed, _mlp(decoder), residual=x), head_norm)
        return normed, normed

    context = GraphBuilder(decoder.epsilon)
    state = context.norm(context.input("taps", width), output_norm)
    _, normed = fused(context, context.embed(table), state)
    context.store_keys(normed, attention, layer=0, rope=rope)
    if scales := [name for name in decoder.file.weights if name.endswith(".scale")]:
        raise decoder.unsupported(f"an MTP block that has the tensor {scales[0]!r:.80}")
    return Drafter(
        context=context.finish(),
        step=step,
        epsilon=decoder.epsilon,
        head=head or target.head,
        taps=(len(target.layer_outputs) - 1,),
        advances=True,
        table=table,
    )


def _block_alone(file: ModelFile) -> ModelFile:
    """The file as a model of one layer. The first MTP block follows the model's own."""
    block = file.count("block_count") - file.count("nextn_predict_layers")
    prefix, keys = f"blk.{block}.", file.architecture
    weights = {
        f"blk.0.{name.removeprefix(prefix)}": weight
        for name, weight in file.weights.items()
        if name.startswith(prefix)
    }
    metadata = {**file.metadata, f"{keys}.block_count": 1, f"{keys}.nextn_predict_layers": 0}
    for key in ("attention.head_count_kv", "feed_forward_length", "expert_feed_forward_length"):
        if isinstance(by_layer := metadata.get(f"{keys}.{key}"), np.ndarray):
            metadata[f"{keys}.{key}"] = by_layer[block:]
    return ModelFile(file.path, metadata, weights)


def _mlp(decoder: DecoderFile) -> Mlp | ExpertsBlock:
    if not decoder.has("blk.0.ffn_gate_inp.weight"):
        return decoder.mlp(0)
    gate = decoder.tensor("blk.0.ffn_gate_inp_shexp.weight")  # A vector, or a matrix of one row.
    return attrs.evolve(
        decoder.experts(0),
        shared=decoder.mlp(0, "_shexp", "expert_shared_feed_forward_length"),
        shared_gate=attrs.evolve(gate, shape=(gate.rows, gate.columns)),
    )
